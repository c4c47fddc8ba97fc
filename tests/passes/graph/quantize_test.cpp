// Weights in 8 or 4 bits, against the oracle on the weights as they were.
#include "ir/eval/compare.h"
#include "ir/plan/plan_json.h"
#include "ir/read/read_graph.h"
#include "tests/passes/graphs.h"
#include "tests/stored_codes.h"

namespace tinyfuse::testing {
namespace {

struct Linear {
  static constexpr int kDepth = 64;
  static constexpr int kColumns = 48;
  Graph graph = graph_of("input x f32 3, 64; weight w f32 64, 48; y = matmul x w;");
  DType dtype = DType::f32;
  Code code = Code::int8;
  Tensors leaves = random_leaves(graph, {});

  Tensor quantized() const {
    const Compilation compiled = compile(graph, {.dtype = dtype, .quantize = code});
    Tensors prepared = run(compiled.plan.weights, {}, leaves);
    CHECK(prepared.at("w").dtype == DType::i8);
    prepared["x"] = leaves.at("x");
    return run(compiled.graphs.back(), {}, prepared).at("y");
  }

  double error() const { return compare(quantized(), run(graph, {}, leaves).at("y")).error; }
};

TEST_CASE_FIXTURE(Linear, "rounding to int8 costs under a percent, and to fp8 a few") {
  CHECK(error() > 1e-4);
  CHECK(error() < 1e-2);
  code = Code::fp8;
  CHECK(error() > 1e-2);
  CHECK(error() < 4e-2);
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
  code = Code::fp8;
  CHECK(as_double(quantized().get(7)) == 0);
}

TEST_CASE("a language model's layers are quantized once for all programs, and its head is not") {
  const Graph graph = small_gpt2({{"n_layer", "2"}, {"tie_word_embeddings", "false"}});
  const Graph weights = compile(graph, {.max_batch = 9, .quantize = Code::int8}).plan.weights;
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
  const Graph weights = compile(graph, {.quantize = Code::int8}).plan.weights;
  std::set<std::string> quantized;
  for (const Output& output : weights.outputs) {
    if (weights[output.node].type.dtype == DType::i8) quantized.insert(output.name);
  }
  CHECK(quantized == std::set<std::string>{"a"});
}

TEST_CASE("fp8 rounds to the nearest, ties to even, and saturates") {
  for (int bits = 0; bits < 0x7e; ++bits) {
    const float low = from_fp8_bits(bits);
    const float middle = (low + from_fp8_bits(bits + 1)) / 2;
    CHECK(fp8_bits(-low) == (bits | 0x80));
    CHECK(fp8_bits(std::nextafter(middle, 0.0f)) == bits);
    CHECK(fp8_bits(middle) == bits + bits % 2);
  }
  CHECK(from_fp8_bits(1) == 0x1p-9f);
  CHECK(from_fp8_bits(fp8_bits(1e9f)) == 448);
}

// A Llama whose projections are stored as `encoding_of` their names says.
struct Stored {
  explicit Stored(const std::function<StoredEncoding(const std::string&)>& encoding_of) {
    for (const auto& [name, values] : leaves) {
      if (name.ends_with("proj.weight")) options.encodings[name] = encoding_of(name);
    }
    store_as_codes(leaves, options.encodings);
    const Compilation compiled = compile(graph, options);
    const Graph& forward = compiled.graphs[last_forward(compiled)];
    for (const NodeId id : nodes_of(forward, Op::weight)) {
      if (const auto& encoding = forward[id].encoding) kept.insert(to_string(*encoding));
    }
    Tensors prepared = run(weights_from_json(plan_to_json(compiled.plan)), {}, leaves);
    prepared["ids"] = leaves.at("ids");
    CHECK(
        compare(run(forward, sizes, prepared).at("logits"), run(graph, sizes, leaves).at("logits"))
            .error < 1e-5);
  }

  Graph graph = read_graph({"llama.json",
                            source_file("models/llama.json"),
                            "",
                            {{"num_hidden_layers", "1"},
                             {"hidden_size", "64"},
                             {"intermediate_size", "96"},
                             {"num_attention_heads", "2"},
                             {"num_key_value_heads", "1"},
                             {"vocab_size", "50"}}})
                    .graph;
  Bindings sizes = {{"batch", 1}, {"tokens", 5}};
  Tensors leaves = random_leaves(graph, sizes);
  CompileOptions options{.target = make_target("sm_75"),
                         .dtype = DType::f32,
                         .max_context = 8,
                         .scores = false,
                         .generates = false};
  std::multiset<std::string> kept;
};

TEST_CASE("a checkpoint's codes are kept through merging, pairing and reordering") {
  const Stored ordered([](const std::string& name) {
    return StoredEncoding{Code::int4, 32, true, 1, contains(name, "down") ? "by down" : "order"};
  });
  CHECK(ordered.kept.count("int4 in groups of 32") == 4);
  CHECK(Stored([](auto) { return StoredEncoding{Code::fp8, 96}; }).kept.count("fp8") == 4);
}

TEST_CASE("weights of different encodings stay apart, and short groups take more bits") {
  const Stored mixed([](const std::string& name) {
    return StoredEncoding{Code::int4, contains(name, "v_") ? 16 : contains(name, "mlp") ? 8 : 32};
  });
  CHECK(mixed.kept == std::multiset<std::string>{"int4 in groups of 32", "int4 in groups of 32",
                                                 "int8 in groups of 16"});
}

}  // namespace
}  // namespace tinyfuse::testing
