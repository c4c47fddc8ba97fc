// The real GPT-2, by its hub name. The expected tokens are those of `transformers` in float32.
#include "tests/cli/command.h"
#include "text/hub/hub.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE_FIXTURE(Sandbox, "GPT-2 on the CPU generates the greedy tokens of transformers") {
  const std::string name = "openai-community/gpt2";
  try {
    HubRepo repo(name);
    for (const char* file : {"config.json", "tokenizer.json", "model.safetensors"})
      repo.fetch(file);
  } catch (const Error& error) {
    skip_program(error.what());
  }
  variables.clear();
  const json result =
      result_of({"generate", name, "The capital of France is", "-n", "16", "--device", "cpu"});
  CHECK(result["tokens"] ==
        json{262, 3139, 286, 262, 4141, 2066, 11, 290, 262, 3139, 286, 262, 4141, 2066, 318, 262});
  CHECK(succeeds({"generate", name, "", "-n", "16", "--device", "cpu"}).out ==
        "\nThe first time I saw the new version of the game, I was so\n");
}

}  // namespace
}  // namespace tinyfuse::testing
