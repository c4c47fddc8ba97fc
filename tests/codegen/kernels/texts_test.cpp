// Packed texts through their kernels, launch by launch and against each text alone.
#include "tests/codegen/kernels/checking.h"
#include "tests/codegen/kernels/running.h"

namespace tinyfuse::testing {
namespace {

Options small_encoder(Tier tier, DType dtype) {
  return {.tier = tier,
          .dtype = dtype,
          .settings = {{"vocab_size", "50"},
                       {"hidden_size", "64"},
                       {"intermediate_size", "32"},
                       {"num_hidden_layers", "1"},
                       {"num_attention_heads", "2"}}};
}

// The texts have 150, 113 and 76 tokens, so each starts and ends inside a tile.
TEST_CASE("packed texts attend only to their own tokens, also in a window, on each tier") {
  for (const Target& target : targets_of(require_gpu())) {
    INFO(name_of(target.tier));
    Options options =
        small_encoder(target.tier, target.tier == Tier::plain ? DType::f32 : DType::f16);
    options.settings["num_hidden_layers"] = "2";
    options.settings["local_attention"] = "40";
    CHECK(check("models/modernbert.json", options, {{"batch", 3}, {"tokens", 150}})
              .contains("encode"));
  }
}

TEST_CASE("positions that are counted in the graph hold for a short text") {
  Options options = small_encoder(targets_of(require_gpu())[0].tier, DType::bf16);
  options.settings["sentence_transformers.pooling"] = "cls";
  CHECK(check("models/roberta.json", options, {{"batch", 2}, {"tokens", 45}})
            .contains("encode to 256 rows"));
}

}  // namespace
}  // namespace tinyfuse::testing
