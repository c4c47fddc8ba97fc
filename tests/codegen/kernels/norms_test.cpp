// The reductions that tiled matmuls take: over parts after their products, and over rows before.
#include "tests/codegen/kernels/beside_oracle.h"
#include "tests/codegen/kernels/checking.h"

namespace tinyfuse::testing {
namespace {

constexpr const char* kManyRows = "`symbols`: {`rows`: {`min`: 300, `max`: 1024}}";

// x = stream + a @ v, and y = norm(x) @ w + x.
std::string residual_block(const std::string& norm, int columns) {
  const auto square = fmt::format("{0}, {0}", columns);
  return graph_text(
      input("a", "`rows`, 72") + ", " + input("stream", fmt::format("`rows`, {}", columns)),
      node("down", "matmul", "`a`, `v`") + ", " + node("x", "add", "`stream`, `down`") + ", " +
          node("n", norm, norm == "rms_norm" ? "`x`, `gain`" : "`x`, `gain`, `shift`",
               "`eps`: 1e-5") +
          ", " + node("up", "matmul", "`n`, `w`") + ", " + node("y", "add", "`up`, `x`"),
      fmt::format("{}, `weights`: {{{}, {}, {}, {}}}", kManyRows,
                  input("v", fmt::format("72, {}", columns)), input("w", square),
                  input("gain", std::to_string(columns)), input("shift", std::to_string(columns))));
}

void check_block(const std::string& norm, int columns, Tier tier, const std::string& tile) {
  INFO(norm, " on ", tile);
  const Graph graph = read(residual_block(norm, columns));
  const Bindings sizes{{"rows", 333}};
  Tensors leaves = random_inputs(graph, sizes);
  // Each row gets a mean and a spread of its own, so that another row's statistics would show.
  const Tensor& stream = leaves.at("stream");
  for (int64_t i = 0; i < stream.count(); ++i) {
    const int64_t row = i / columns;
    stream.set(i, (stream.as<float>()[i] + static_cast<double>(row % 5 - 2)) /
                      static_cast<double>(1 + row % 7));
  }
  for (const NodeId id : nodes_of(graph, Op::weight))
    leaves[graph[id].name] = random_weight(graph, id);
  const LeafSource source = [&](const Node& leaf) { return leaves.at(leaf.name); };
  CompileOptions options{{require_gpu().capability, tier}, DType::f16};
  add_tile_setting(options.tiles.by_hand, tile);
  add_tile_setting(options.tiles.by_hand, "down=" + tile + ",norm");
  std::set<std::string> reached;
  const Tensor y = load_on(require_gpu(), graph, options, source, &reached).run(leaves).at("y");
  CHECK(compare(y, evaluate(graph, sizes, source).at("y")).error < 1e-3);
  CHECK_FALSE(reached.contains("reduce_rows"));
}

TEST_CASE("a norm between two matmuls, on each kind of tile and with ragged edges") {
  if (require_gpu().capability < 80) return;
  check_block("layer_norm", 320, Tier::mma, "128x128");
  check_block("rms_norm", 64, Tier::mma, "64x128");
  if (!is_hopper()) return;
  for (const char* tile : {"128x192,ping-pong", "256x128,pairs", "64x64,ping-pong"})
    check_block("layer_norm", 320, Tier::wgmma, tile);
  check_block("rms_norm", 1152, Tier::wgmma, "128x256");
}

TEST_CASE("a matmul that is stored and also reduced in parts, on each tier") {
  const std::string text =
      graph_text(input("a", "`rows`, 72", "f16") + ", " + input("v", "72, 192", "f16"),
                 node("product", "matmul", "`a`, `v`") + ", " + node("x", "relu", "`product`") +
                     ", " + node("parts", "reshape", "`x`", "`shape`: [`rows`, 3, 64]") + ", " +
                     node("peaks", "reduce_max", "`parts`") + ", " +
                     node("y", "concat", "`x`, `peaks`", "`axis`: 1"),
                 kManyRows);
  CHECK_FALSE(check_graph(text, {{"rows", 301}}, DType::f16).contains("reduce_rows"));
}

TEST_CASE("a part's reader that needs another thread's sums stays out of the matmul") {
  const auto slice = [](const char* out, const char* in, int start, int stop) {
    return node(out, "slice", in, fmt::format("`axis`: 2, `start`: {}, `stop`: {}", start, stop));
  };
  const std::string text = graph_text(
      input("a", "`rows`, 64", "f16") + ", " + input("v", "64, 256", "f16") + ", " +
          input("z", "`rows`, 4, 64") + ", " + input("gain", "64"),
      node("product", "matmul", "`a`, `v`") + ", " +
          node("wide", "cast", "`product`", "`dtype`: `f32`") + ", " +
          node("parts", "reshape", "`wide`", "`shape`: [`rows`, 4, 64]") + ", " +
          node("n", "rms_norm", "`parts`, `gain`", "`eps`: 1e-5") + ", " +
          slice("left", "`z`", 0, 16) + ", " + slice("middle", "`n`", 16, 48) + ", " +
          slice("right", "`z`", 48, 64) + ", " +
          node("mixed", "concat", "`left`, `middle`, `right`", "`axis`: 2") + ", " +
          node("sum", "add", "`n`, `mixed`") + ", " + node("y", "cast", "`sum`", "`dtype`: `f16`"),
      kManyRows);
  CHECK(check_graph(text, {{"rows", 301}}, DType::f16).contains("reduce_rows"));
}

TEST_CASE("a ragged last part of an odd width is stored by columns, on each tier") {
  const std::string text =
      graph_text(input("a", "`rows`, 64", "f16") + ", " + input("v", "64, 101", "f16") + ", " +
                     input("rest", "`rows`, 27", "f16"),
                 node("product", "matmul", "`a`, `v`") + ", " +
                     node("padded", "concat", "`product`, `rest`", "`axis`: 1") + ", " +
                     node("parts", "reshape", "`padded`", "`shape`: [`rows`, 2, 64]") + ", " +
                     node("peaks", "reduce_max", "`parts`", "`keepdims`: true") + ", " +
                     node("y", "sub", "`parts`, `peaks`"),
                 kManyRows);
  CHECK_FALSE(check_graph(text, {{"rows", 301}}, DType::f16).contains("reduce_rows"));
}

TEST_CASE("three reductions of a short row that a matmul's epilogue reads, on each tier") {
  const std::string text = graph_text(
      input("a", "`rows`, 72", "f16") + ", " + input("v", "77, 72", "f16") + ", " +
          input("gates", "`rows`, 37"),
      node("peak", "reduce_max", "`gates`", "`keepdims`: true") + ", " +
          node("low", "reduce_min", "`gates`", "`keepdims`: true") + ", " +
          node("sum", "reduce_sum", "`gates`", "`keepdims`: true") + ", " +
          node("turned", "transpose", "`v`", "`perm`: [1, 0]") + ", " +
          node("product", "matmul", "`a`, `turned`") + ", " +
          node("wide", "cast", "`product`", "`dtype`: `f32`") + ", " +
          node("scaled", "mul", "`wide`, `peak`") + ", " + node("moved", "sub", "`scaled`, `low`") +
          ", " + node("y", "add", "`moved`, `sum`"),
      kManyRows);
  for (const Target& target : targets_of(require_gpu())) {
    const auto reached = check_graph(text, {{"rows", 301}}, DType::f16, {}, {target});
    CHECK(reached.contains("reduce_rows") == (target.tier == Tier::plain));
  }
}

TEST_CASE("the norms of heads, their rotary positions and the cache write join the matmul") {
  for (const Target& target : targets_of(require_gpu())) {
    if (target.tier == Tier::plain) continue;
    // With a bias, a norm from the layer before, and packed rows; then with the widest heads.
    for (const bool is_wide : {false, true}) {
      INFO(name_of(target.tier), is_wide);
      const char* head = is_wide ? "128" : "64";
      Options options{.tier = target.tier, .max_batch = is_wide ? 1 : 2};
      options.settings = {
          {"model_type", "qwen3"},      {"num_hidden_layers", "2"},
          {"hidden_size", "64"},        {"intermediate_size", "64"},
          {"num_attention_heads", "2"}, {"num_key_value_heads", "1"},
          {"head_dim", head},           {"attention_bias", is_wide ? "false" : "true"},
          {"vocab_size", "101"},        {"max_position_embeddings", "300"}};
      const Bindings sizes{{"batch", is_wide ? 1 : 2}, {"tokens", is_wide ? 261 : 133}};
      CHECK_FALSE(check("models/llama.json", options, sizes).empty());
    }
  }
}

TEST_CASE("language models whose matmuls take their norms") {
  if (require_gpu().capability < 80) return;
  Options options{.max_batch = 2};
  add_tile_setting(options.tiles, "norm");
  const Bindings sizes{{"batch", 2}, {"tokens", 133}};
  options.settings = {{"n_layer", "2"},
                      {"n_embd", "128"},
                      {"n_head", "2"},
                      {"vocab_size", "301"},
                      {"n_positions", "200"}};
  CHECK(check("models/gpt2.json", options, sizes).contains("score"));
  options.dtype = DType::bf16;
  options.settings = {{"num_hidden_layers", "2"},        {"hidden_size", "128"},
                      {"intermediate_size", "192"},      {"num_attention_heads", "2"},
                      {"num_key_value_heads", "1"},      {"vocab_size", "301"},
                      {"max_position_embeddings", "200"}};
  CHECK(check("models/llama.json", options, sizes).contains("packed prefill"));
}

}  // namespace
}  // namespace tinyfuse::testing
