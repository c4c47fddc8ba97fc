// 8-bit weights, against the oracle on the weights as they were.
#include "ir/eval/compare.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

struct Linear {
  static constexpr int kDepth = 64;
  static constexpr int kColumns = 48;
  Graph graph = graph_of("input x f32 3, 64; weight w f32 64, 48; y = matmul x w;");
  DType dtype = DType::f32;
  Tensors leaves = random_leaves(graph, {});

  Tensor quantized() const {
    const Compilation compiled = compile(graph, {.dtype = dtype, .quantized = true});
    Tensors prepared = run(compiled.plan.weights, {}, leaves);
    CHECK(prepared.at("w").dtype == DType::i8);
    prepared["x"] = leaves.at("x");
    return run(compiled.graphs.back(), {}, prepared).at("y");
  }

  double error() const { return compare(quantized(), run(graph, {}, leaves).at("y")).error; }
};

TEST_CASE_FIXTURE(Linear, "rounding to 8 bits costs under a percent") {
  CHECK(error() > 1e-4);
  CHECK(error() < 1e-2);
}

TEST_CASE_FIXTURE(Linear, "a depth with huge inputs and tiny weights keeps its precision") {
  for (int column = 0; column < kColumns; ++column)
    leaves["w"].set(column, as_double(leaves["w"].get(column)) / 1000);
  for (int row = 0; row < 3; ++row) leaves["x"].set(int64_t{row} * kDepth, 1e4);
  CHECK(error() < 1e-2);
}

TEST_CASE_FIXTURE(Linear, "a large input on a heavy depth still fits in 16 bits") {
  for (int column = 0; column < kColumns; ++column) leaves["w"].set(column, 9.0);
  leaves["x"].set(0, 6e4);
  dtype = DType::f16;
  CHECK(error() < 1e-2);
}

TEST_CASE_FIXTURE(Linear, "weights of zero stay zero") {
  for (int i = 0; i < kDepth * kColumns; ++i) {
    if (i < kColumns || i % kColumns == 5) leaves["w"].set(i, 0.0);
  }
  CHECK(error() < 1e-2);
  CHECK(as_double(quantized().get(5)) == 0);
  leaves["w"] = Tensor::zeros(DType::f32, {kDepth, kColumns});
  CHECK(as_double(quantized().get(7)) == 0);
}

TEST_CASE("a language model's layers are quantized once for all programs, and its head is not") {
  const Graph graph = small_gpt2({{"n_layer", "2"}, {"tie_word_embeddings", "false"}});
  const Graph weights = compile(graph, {.max_batch = 9, .quantized = true}).plan.weights;
  std::map<DType, std::set<std::string>> names;
  for (const Output& output : weights.outputs)
    names[weights[output.node].type.dtype].insert(output.name);
  CHECK(names[DType::i8].size() == 8);
  CHECK(names[DType::f16].contains("lm_head.weight"));
  CHECK(contains(error_of([] { graph_of("input x i8 8; y = neg x;"); }), "i8"));
}

TEST_CASE("nor is a head that has an adapter beside it, or a weight of an odd depth") {
  const Graph graph = graph_of(
      "input ids i32 `batch`, `tokens`; weight table f32 50, 24; weight odd f32 24, 32;"
      "weight head f32 32, 50; weight a f32 32, 16; weight b f32 16, 50;"
      "words = gather table ids; x = matmul words odd; base = matmul x head; t = tanh x;"
      "low = matmul t a; more = matmul low b; logits = add base more; output logits;");
  const Graph weights = compile(graph, {.quantized = true}).plan.weights;
  std::set<std::string> quantized;
  for (const Output& output : weights.outputs) {
    if (weights[output.node].type.dtype == DType::i8) quantized.insert(output.name);
  }
  CHECK(quantized == std::set<std::string>{"a"});
}

}  // namespace
}  // namespace tinyfuse::testing
