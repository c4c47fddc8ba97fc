// Small models through their kernels in f16, against the recorded outputs of transformers.
#include "tests/codegen/kernels/running.h"
#include "tests/models/recorded.h"

namespace tinyfuse::testing {
namespace {

constexpr double kBound = 6e-3;

GpuInstance load(const json& expected, const Target& target) {
  return load_on(require_gpu(), graph_for(expected.at("config")).graph,
                 {.target = target, .dtype = DType::f16}, weight_for);
}

TEST_CASE("an encoder's mask may have holes, or hide a whole row, on each tier") {
  const json expected = recorded().at("bert");
  for (const Target& target : targets_of(require_gpu())) {
    INFO(name_of(target.tier));
    GpuInstance model = load(expected, target);
    check_encoder(model, expected, kBound);
  }
}

TEST_CASE("rotary positions, grouped heads, their norms and a window hold through the cache") {
  for (const char* name : {"qwen2 with a window", "qwen3"}) {
    const json expected = recorded().at(name);
    GpuInstance model = load(expected, targets_of(require_gpu())[0]);
    check_cached(model, expected, kBound);
  }
}

TEST_CASE("two thetas, partial and scaled positions, and norms after blocks hold in kernels") {
  for (const char* name : {"gemma3", "olmo2", "phi3 with longrope"}) {
    INFO(name);
    const json expected = recorded().at(name);
    GpuInstance model = load(expected, targets_of(require_gpu())[0]);
    check_cached(model, expected, kBound);
  }
}

}  // namespace
}  // namespace tinyfuse::testing
