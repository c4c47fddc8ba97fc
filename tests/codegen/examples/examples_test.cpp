// The CUDA under examples/ is what the compiler prints today, so a change to it shows in the diff.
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
        dump(resolve_source(root / graph, options), options, Stage::cuda).at(0).text;
    const bool is_current = read_file(root / cuda) == printed;
    const std::string advice = fmt::format("{} is out of date. Run `make examples`.", cuda);
    CHECK_MESSAGE(is_current, advice);
  }
}

}  // namespace
}  // namespace tinyfuse::testing
