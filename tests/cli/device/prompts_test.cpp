// `generate --prompts` and --devices, on the simulator or a GPU.
#include "tests/cli/command.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {
namespace {

struct Replicated : Sandbox {
  Replicated() {
    require_gpu();
    variables["TINYFUSE_SIMULATED_CARDS"] = "2";
    write_file(at("in.jsonl"), varied_prompts(14));
  }

  std::map<int, json> results_of(const char* model, Words words) const {
    words.insert(words.begin(), {"generate", model, "--prompts", "in.jsonl", "--seed", "1"});
    return by_index(succeeds(words).out);
  }
};

TEST_CASE_FIXTURE(Replicated, "a batch in f32 gives what the CPU does a prompt at a time") {
  const std::map<int, json> expected = results_of("tiny", {"--device", "cpu", "--batch", "1"});
  succeeds({"compile", "tiny", "-o", "plan", "--dtype", "f32", "--max-batch", "10"});
  hide("TINYFUSE_NVRTC");
  for (const Words& batch : {Words{}, Words{"--batch", "3"}}) {
    const std::map<int, json> results = results_of("plan", batch);
    REQUIRE(results.size() == 14);
    for (const auto& [index, result] : results) check_same_completion(result, expected.at(index));
    Words replicated = batch;
    replicated.insert(replicated.end(), {"--devices", "all"});
    CHECK(results_of("plan", replicated) == results);
  }
  refuses({"generate", "plan", "--prompts", "in.jsonl", "--batch", "11"},
          {"--batch 11", "--max-batch"});
  refuses({"generate", "plan", "--prompts", "in.jsonl", "--devices", "0,99"}, {"no GPU cuda:99"});
}

TEST_CASE_FIXTURE(Replicated, "replicas score to the bits of one") {
  const std::string text = "Of shoes and ships and sealing wax, of cabbages and kings";
  const auto scores_on = [&](const char* devices) {
    return succeeds({"score", "tiny", "-", "--json", "--max-batch", "1", "--stride", "8",
                     "--devices", devices},
                    text)
        .out;
  };
  const std::string alone = scores_on("0");
  CHECK(json::parse(alone)["count"] == text.size() - 1);
  CHECK(scores_on("0,0") == alone);
  CHECK(scores_on("all") == alone);
}

}  // namespace
}  // namespace tinyfuse::testing
