// The CUDA under examples/ is what the compiler prints today, so a change to it shows in the diff.
#include <regex>
#include <sstream>

#include "engine/dump.h"
#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE("the examples are up to date") {
  const Path root = TINYFUSE_SOURCE_DIR;
  const Options options{.arch = "sm_90a"};
  for (const auto& [graph, cuda] : {std::pair("models/gpt2.json", "examples/gpt2.cu"),
                                    {"examples/identity.json", "examples/identity.cu"}}) {
    const std::string printed =
        dump(resolve_source(root / graph, options), options, "cuda").at(0).text;
    const bool is_current = read_file(root / cuda) == printed;
    const std::string advice = fmt::format("{} is out of date. Run `make examples`.", cuda);
    CHECK_MESSAGE(is_current, advice);
  }
}

TEST_CASE("each function and struct that they declare is used, and each kernel is introduced") {
  const std::regex declaration(R"(^(?:DEVICE [^(]*|struct )\b(?!alignas)(\w+)(?:\(| \{))");
  const std::regex word(R"(\w+)");
  for (const char* file : {"examples/gpt2.cu", "examples/identity.cu"}) {
    const std::string text = read_file(Path(TINYFUSE_SOURCE_DIR) / file);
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
    for (const char* unused : {"to_bf16", "dequantize.cuh"}) CHECK_FALSE(contains(text, unused));
    for (const auto& each : declarations)
      CHECK_MESSAGE(mentions[each.first] > each.second, each.first);
  }
}

}  // namespace
}  // namespace tinyfuse::testing
