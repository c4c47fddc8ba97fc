// Runs the tutorial's commands with no GPU, and holds what it shows of their output to the real
// one.
#include <iterator>
#include <sstream>

#include "tests/cli/command.h"

namespace tinyfuse::testing {
namespace {

struct Example {
  std::string command;
  std::vector<std::string> pieces = {""};  // of its output, with anything between them
};

std::vector<Example> read_examples(const Path& page) {
  std::vector<Example> examples;
  std::istringstream lines(read_file(page));
  bool is_inside = false;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("```")) {
      is_inside = line == "```console";
    } else if (is_inside && line.starts_with("$ ")) {
      examples.push_back({line.substr(2)});
    } else if (is_inside && line == "...") {
      examples.back().pieces.emplace_back();
    } else if (is_inside) {
      examples.back().pieces.back() += line + "\n";
    }
  }
  return examples;
}

TEST_CASE_FIXTURE(Sandbox, "the tutorial shows what its commands print") {
  const Path root = TINYFUSE_SOURCE_DIR;
  hide("TINYFUSE_DRIVER");
  for (const char* name : {"examples", "models"})
    std::filesystem::create_directory_symlink(root / name, at(name));
  std::filesystem::create_directory(at("build"));
  const std::vector<Example> examples = read_examples(root / "docs/tutorial.md");
  REQUIRE(examples.size() >= 10);
  for (const Example& example : examples) {
    INFO(example.command);
    std::istringstream command(example.command);
    const Words words(std::istream_iterator<std::string>(command), {});
    REQUIRE(words[0] == "build/tinyfuse");
    const std::string out = "\n" + succeeds({words.begin() + 1, words.end()}).out;
    CHECK(out.starts_with("\n" + example.pieces.front()));
    CHECK(out.ends_with(example.pieces.back()));
    size_t at = 0;
    for (const std::string& piece : example.pieces) {
      at = out.find("\n" + piece, at);
      REQUIRE_MESSAGE(at != std::string::npos, piece);
      at += piece.size();
    }
  }
}

}  // namespace
}  // namespace tinyfuse::testing
