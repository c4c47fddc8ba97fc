// Whole language models through their kernels: prefill, the cache and sampling.
#include <cmath>

#include "engine/weights/random.h"
#include "tests/codegen/kernels/checking.h"
#include "tests/codegen/kernels/running.h"
#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {
namespace {

Options gpt2(DType dtype, std::optional<Tier> tier, int64_t max_batch) {
  return {.tier = tier,
          .dtype = dtype,
          .max_batch = max_batch,
          .settings = {{"n_layer", "2"},
                       {"n_embd", dtype == DType::f16 ? "128" : "32"},
                       {"n_head", "2"},
                       {"vocab_size", "301"},
                       {"n_positions", "200"}}};
}

TEST_CASE("a two-layer GPT-2 matches the oracle in prefill and through the cache") {
  std::set<std::string> all = {
      "prefill",           "packed prefill to 256 rows", "packed prefill", "decode",
      "decode to batch 2", "decode to batch 3",          "score",          "forward"};
  if (require_gpu().capability >= 80)
    all.insert({"prefill to 8 rows", "persistent decode", "persistent decode to batch 2",
                "persistent decode to batch 3"});
  CHECK(check("models/gpt2.json", gpt2(DType::f16, std::nullopt, 3)) == all);
  CHECK(check("models/gpt2.json", gpt2(DType::f32, Tier::plain, 1), {{"tokens", 35}})
            .contains("prefill"));
  CHECK(check("models/gpt2.json", gpt2(DType::bf16, std::nullopt, 9), {{"batch", 9}, {"tokens", 1}})
            .contains("decode to batch 9"));
}

TEST_CASE("so does one whose attention is not fused, and which recomputes nothing") {
  Options apart = gpt2(DType::f16, std::nullopt, 1);
  apart.settings["n_layer"] = "1";
  apart.settings["n_positions"] = "40";
  apart.disabled = {"attention", "recompute", "vectorise"};
  CHECK(check("models/gpt2.json", apart, {{"tokens", 21}}).contains("prefill"));
  CHECK(check("models/gpt2.json", apart, {{"tokens", 1}}).contains("decode"));
}

TEST_CASE("so does a wide batch whose deep matmuls are cut") {
  Options deep = gpt2(DType::bf16, std::nullopt, 11);
  deep.settings["n_inner"] = "1024";
  if (require_gpu().capability >= 80) add_tile_setting(deep.tiles, "mlp.down=split=2");
  CHECK(check("models/gpt2.json", deep, {{"batch", 11}, {"tokens", 1}})
            .contains("decode to batch 11"));
}

TEST_CASE("so do 8-bit weights, in each type and on threads too") {
  const auto quantized = [](DType dtype, std::optional<Tier> tier, int64_t rows, int64_t tokens) {
    Options options = gpt2(dtype, tier, rows);
    options.quantize = dtype == DType::bf16 ? Code::fp8 : Code::int8;
    options.settings["n_layer"] = "1";
    return check("models/gpt2.json", options, {{"batch", rows}, {"tokens", tokens}});
  };
  CHECK(quantized(DType::f16, std::nullopt, 1, 21).contains("decode"));
  CHECK(quantized(DType::bf16, std::nullopt, 3, 1).contains("decode to batch 3"));
  CHECK(quantized(DType::f32, Tier::plain, 2, 1).contains("decode to batch 2"));
}

TEST_CASE("so does a model with rotary positions, grouped heads, a gate and a window") {
  for (const Target& target : targets_of(require_gpu())) {
    const Options qwen2{.tier = target.tier,
                        .max_batch = 2,
                        .settings = {{"model_type", "qwen2"},
                                     {"num_hidden_layers", "1"},
                                     {"hidden_size", "64"},
                                     {"intermediate_size", "88"},
                                     {"num_attention_heads", "4"},
                                     {"num_key_value_heads", "2"},
                                     {"use_sliding_window", "true"},
                                     {"sliding_window", "20"},
                                     {"max_window_layers", "0"},
                                     {"vocab_size", "101"},
                                     {"max_position_embeddings", "300"}}};
    const auto programs = check("models/llama.json", qwen2, {{"batch", 2}, {"tokens", 70}});
    CHECK(programs.contains("packed prefill to 256 rows"));
    CHECK(programs.contains("decode to batch 2"));
  }
}

TEST_CASE("an encoder with a padding mask matches the oracle, on short and long inputs") {
  const Options bert{.dtype = DType::f16,
                     .settings = {{"num_hidden_layers", "1"},
                                  {"hidden_size", "64"},
                                  {"intermediate_size", "96"},
                                  {"num_attention_heads", "2"},
                                  {"vocab_size", "101"}}};
  CHECK(check("models/bert.json", bert, {{"batch", 1}, {"tokens", 21}})
            .contains("forward to 256 rows"));
  CHECK(check("models/bert.json", bert, {{"batch", 3}, {"tokens", 90}})
            .contains("forward to 512 rows"));
}

// Its logits after token t are row t of a table, so the test chooses them.
struct TableModel {
  static constexpr int kVocabulary = 27003;  // a whole batch of loads, and a rest
  static constexpr int kNewTokens = 4;
  Gpu gpu = require_gpu();
  Tensor table = random_floats("table", DType::f32, {1, kVocabulary}, -100, 2);
  Graph graph = read_graph({"table.json", R"({"format": 1,
    "inputs": {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}},
    "weights": {"table": {"shape": [1, 27003]}},
    "nodes": [{"out": "zeros", "op": "mul", "in": ["ids", 0]},
              {"out": "logits", "op": "gather", "in": ["table", "zeros"]}],
    "outputs": ["logits"]})"})
                    .graph;

  void check_against_cpu(const std::vector<Sampling>& all) const {
    for (const Target& target : {targets_of(gpu)[0], targets_of(gpu).back()})
      check_against_cpu(all, target);
  }

  // The first tier decodes in the persistent kernel, and the last in launches.
  void check_against_cpu(const std::vector<Sampling>& all, const Target& target) const {
    GpuInstance model = load_on(gpu, graph, {.target = target, .dtype = DType::f32},
                                [&](const Node&) { return table; });
    for (const Sampling& settings : all) {
      const std::span<const float> logits(table.as<float>(), kVocabulary);
      std::vector<int32_t> text = {0, sample_token(logits, {}, 0)};
      for (const Token& token : generate(model, text, kNewTokens, settings)) {
        const auto penalised =
            penalise(logits, mark_seen(text, kVocabulary), settings.repetition_penalty);
        CHECK_MESSAGE(token.id == sample_token(penalised, settings, static_cast<int>(text.size())),
                      "seed ", settings.seed);
        CHECK(std::abs(token.logprob - log_probability(logits, token.id)) < 1e-4);
        text.push_back(token.id);
      }
      CHECK(text.size() == 2 + kNewTokens);
    }
  }
};

TEST_CASE_FIXTURE(TableModel, "the GPU draws the tokens that the CPU draws") {
  check_against_cpu({{},
                     {1.0F, 1.0F, 0, 1, 1},
                     {3.0F, 1.0F, 5, 1, 2},
                     {0.7F, 0.3F, 0, 1, 3},
                     {5.0F, 0.5F, 40, 1, 4},
                     {9.0F, 1e-9F, 3, 1, 5},
                     {1.0F, 1.0F, 99999, 1, 6},
                     {1.0F, 0.95F, 50, 1, 7},
                     {9.0F, 1.0F, 100, 1, 8},
                     {9.0F, 0.99F, 101, 1, 9},
                     {9.0F, 0.2F, 3000, 1, 10},
                     {9.0F, 1e-9F, 0, 1, 11},
                     {2.0F, 1.0F, 0, 1, 12, 0.6F},
                     {2.0F, 0.9F, 30, 1, 13, 0.9F},
                     {2.0F, 0.9F, 0, 1, 14, 1.0F}});
}

TEST_CASE_FIXTURE(TableModel, "a repetition penalty reaches the prompt's tokens and the new ones") {
  table.set(40, 3.0);
  table.set(kVocabulary - 1, 2.5);
  table.set(41, 2.0);
  check_against_cpu({{.repetition_penalty = 1.4F},
                     {0.3F, 1.0F, 0, 9, 1},
                     {1.0F, 0.9F, 3, 9, 2},
                     {1.0F, 0.5F, 200, 9, 3},
                     {1.0F, 1.0F, 5, 0.5F, 4}});
}

TEST_CASE_FIXTURE(TableModel, "sampling copes with ties and -inf") {
  for (int token = 0; token < kVocabulary; ++token)
    table.set(token, token % 3 == 2 ? -1.0F : -INFINITY);
  for (const int token : {1100, 77, kVocabulary - 1}) table.set(token, 2.0);
  check_against_cpu({{},
                     {1.0F, 1.0F, 2, 1, 1},
                     {1.0F, 0.01F, 0, 1, 2},
                     {1.0F, 0.9F, 2000, 1, 3},
                     {1.0F, 1.0F, 5, 1, 4}});
}

}  // namespace
}  // namespace tinyfuse::testing
