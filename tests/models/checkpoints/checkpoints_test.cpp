// Real checkpoints on the CPU, by their hub names, against the recorded outputs of transformers.
#include "engine/run/open.h"
#include "tests/models/recorded.h"
#include "tests/stepping.h"
#include "text/hub/hub.h"

namespace tinyfuse::testing {
namespace {

const Options kOnCpu{.device = DeviceKind::cpu};

Source download(const std::string& name) {
  try {
    HubRepo repo(name);
    for (const char* file : {"config.json", "model.safetensors"}) repo.fetch(file);
  } catch (const Error& error) {
    skip_program(error.what());
  }
  return resolve_source(name, kOnCpu);
}

TEST_CASE("SmolLM2") {
  const std::string name = "HuggingFaceTB/SmolLM2-135M-Instruct";
  const json expected = recorded().at(name);
  const std::unique_ptr<Instance> model = open_model(download(name), kOnCpu);
  check_cached(*model, expected, 5e-5);
  CHECK(json(ids_of(generate(*model, expected.at("ids"), 8))) == expected.at("greedy"));
}

TEST_CASE("MiniLM") {
  const std::string name = "sentence-transformers/all-MiniLM-L6-v2";
  check_encoder(*open_model(download(name), kOnCpu), recorded().at(name), 5e-5);
}

}  // namespace
}  // namespace tinyfuse::testing
