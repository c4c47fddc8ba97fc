// Plans and bundles of checkpoints that are already quantized.
#include "tests/cli/quantized.h"

#include "engine/load/encodings.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {
namespace {

using QuantizedOnDevice = WithQuantized<Sandbox>;
TEST_CASE_FIXTURE(QuantizedOnDevice,
                  "a plan and a bundle keep a quantized checkpoint's encodings") {
  require_gpu();
  Recipe recipe = kGptq;
  recipe.has_zeros = recipe.is_shuffled = true;
  write_two_layers(recipe, 96);
  const auto run = [&](Words words) {
    words.insert(words.begin(), {"run", "--input", "x", "-o", "y"});
    succeeds(words);
    return read_safetensors(at("y")).at("y");
  };
  const Tensor expected = run({"plain", "--device", "cpu"});
  const StoredEncodings encodings = encodings_of(resolve_source(at("quantized"), {}));
  succeeds({"compile", "quantized", "-o", "plan", "--dtype", "f16"});
  succeeds({"compile", "plan", "-o", "bundle", "--bundle"});
  succeeds({"compile", "bundle", "-o", "bundle"});
  for (const char* model : {"plan", "bundle"}) {
    CHECK(encodings_of(resolve_source(at(model), {})) == encodings);
    for (const char* part : {"linear.weight#codes", "conv.weight#zeros", "#order"})
      CHECK(contains(read_file(at(model) / "plan.json"), part));
    const Tensor y = run({model});
    for (int64_t i = 0; i < y.count(); ++i)
      CHECK(std::abs(as_double(y.get(i)) - as_double(expected.get(i))) < 0.02);
    refuses({"run", model, "--input", "x", "-o", "z", "--weights", "plain"},
            {"quantizes the weight", "this one does not"});
  }
  succeeds({"check", "plan"});
  succeeds({"check", "plan", "--weights", "random"});
  write_two_layers(kGptq, 96);
  refuses({"run", "plan", "--input", "x", "-o", "z"}, {"quantizes in another way"});
}

}  // namespace
}  // namespace tinyfuse::testing
