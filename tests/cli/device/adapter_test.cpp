// An adapter reaches the GPU's weights, and neither a plan nor a bundle loses it.
#include "tests/cli/adapters.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE_FIXTURE(WithAdapter<Sandbox>, "a plan and a bundle keep their adapter") {
  require_gpu();
  const json expected = tokens_of({"merged", "--device", "cpu"});
  REQUIRE(tokens_of({"tiny", "--device", "cpu"}) != expected);
  succeeds({"compile", "lora", "-o", "plan", "--dtype", "f32"});
  CHECK(tokens_of({"plan"}) == expected);
  CHECK(tokens_of({"plan", "--weights", "tiny", "--device", "cpu"}) == expected);
  succeeds({"compile", "plan", "-o", "bundle", "--bundle"});

  std::filesystem::rename(at("lora"), at("moved"));
  refuses({"generate", "plan", "a"}, {"lora", "--adapter"});
  CHECK(tokens_of({"plan", "--adapter", "moved", "--device", "cpu"}) == expected);
  CHECK(tokens_of({"bundle"}) == expected);
  refuses({"generate", "bundle", "a", "--adapter", "moved"}, {"--weights"});
  refuses({"generate", "bundle", "a", "--weights", "tiny"}, {"give --adapter too"});
  CHECK(tokens_of({"bundle", "--weights", "tiny", "--adapter", "moved", "--device", "cpu"}) ==
        expected);

  json manifest = json::parse(read_file(at("plan/manifest.json")));
  manifest.erase("adapter");
  write_file(at("plan/manifest.json"), manifest.dump());
  refuses({"generate", "plan", "a"}, {"manifest.json"});
}

}  // namespace
}  // namespace tinyfuse::testing
