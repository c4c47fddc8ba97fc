// `embed` from a bundle and on replicas, on the simulator or a GPU.
#include "tests/cli/encoders.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE_FIXTURE(Sandbox,
                  "a bundle embeds as its checkpoint does, to the same bits in any company") {
  require_gpu();
  variables["TINYFUSE_SIMULATED_CARDS"] = "2";
  write_bert(at("bert"), "Model");
  write_sentence_files(at("bert"), {{"pooling_mode_max_tokens", true}}, {"Normalize"});
  const Words texts = varied_texts(24);
  write_file(at("in.txt"), as_lines(texts));
  const std::map<int, json> expected =
      by_index(succeeds({"embed", "bert", "in.txt", "--device", "cpu"}).out);
  succeeds({"compile", "bert", "--bundle", "-o", "bundle", "--max-context", "32"});
  std::filesystem::remove_all(at("bert"));
  hide("TINYFUSE_NVRTC");
  const std::map<int, json> results = by_index(succeeds({"embed", "bundle", "in.txt"}).out);
  REQUIRE(results.size() == texts.size());
  for (const auto& [index, result] : results)
    CHECK(largest_gap(result["embedding"], expected.at(index)["embedding"]) < 2e-3);
  const std::map<int, json> few = by_index(
      succeeds({"embed", "bundle", "-", "--devices", "all"}, as_lines({texts[3], texts[20]})).out);
  CHECK(few.at(0)["embedding"] == results.at(3)["embedding"]);
  CHECK(few.at(1)["embedding"] == results.at(20)["embedding"]);
}

}  // namespace
}  // namespace tinyfuse::testing
