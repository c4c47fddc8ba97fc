// The CUDA under examples/ is what the compiler prints today, so a change to it shows in the diff.
#include <regex>
#include <sstream>

#include "engine/inspect/inspect.h"
#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

std::string cuda_of(const char* graph, std::optional<Role> role = {}, bool only_generated = false) {
  const Options options{.arch = "sm_90a"};
  const Source source = resolve_source(Path(TINYFUSE_SOURCE_DIR) / graph, options);
  return dump(source, options, "cuda", {role}, only_generated).at(0).text;
}

TEST_CASE("the examples are up to date") {
  const char* gpt2 = "models/gpt2.json";
  for (const auto& [file, printed] :
       {std::pair("examples/gpt2.cu",
                  cuda_of(gpt2, Role::prefill, true) + cuda_of(gpt2, Role::decode, true)),
        {"examples/identity.cu", cuda_of("examples/identity.json")}}) {
    const bool is_current = read_file(Path(TINYFUSE_SOURCE_DIR) / file) == printed;
    const std::string advice = fmt::format("{} is out of date. Run `make examples`.", file);
    CHECK_MESSAGE(is_current, advice);
  }
}

TEST_CASE("stores under one guard share it, and count from a named offset") {
  const std::string text = cuda_of("models/gpt2.json", Role::decode, true);
  CHECK(contains(text, "const Index cache_keys_at = (page_at - 1) * 49152"));
  CHECK_FALSE(std::regex_search(text, std::regex(R"((if \(.*\{)\n(.*;\n)+ *\}\n *\1)")));
}

TEST_CASE("each function and struct that a dump declares is used, and each kernel is introduced") {
  const std::regex declaration(R"(^(?:DEVICE [^(]*|struct )\b(?!alignas)(\w+)(?:\(| \{))");
  const std::regex word(R"(\w+)");
  for (const char* graph : {"models/gpt2.json", "examples/identity.json"}) {
    const std::string text = cuda_of(graph);
    const std::string header = text.substr(0, text.find("\n\n"));
    std::map<std::string, int> declarations;
    std::map<std::string, int> mentions;
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) {
      line = line.substr(0, line.find("//"));
      if (std::smatch found; std::regex_search(line, found, declaration)) ++declarations[found[1]];
      for (std::sregex_iterator at(line.begin(), line.end(), word), end; at != end; ++at)
        ++mentions[at->str()];
      if (!line.starts_with("void ")) continue;
      const std::string kernel = line.substr(5, line.find('(') - 5);
      CHECK_MESSAGE(contains(header, kernel), kernel);
      CHECK_MESSAGE(contains(text, "\n// " + kernel + ": "), kernel);
    }
    REQUIRE(declarations.size() > 5);
    for (const char* unused : {"to_bf16", "encoded.cuh"}) CHECK_FALSE(contains(text, unused));
    for (const auto& each : declarations)
      CHECK_MESSAGE(mentions[each.first] > each.second, each.first);
  }
}

}  // namespace
}  // namespace tinyfuse::testing
