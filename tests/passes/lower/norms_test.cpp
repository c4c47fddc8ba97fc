// Norms that the tiled matmuls on both sides of them take.
#include "ir/eval/compare.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

constexpr const char* kLayerNorm = "n = layer_norm x gain shift | `eps`: 1e-5;";
constexpr const char* kRmsNorm = "n = rms_norm x gain | `eps`: 1e-5;";

// x = stream + a @ v, `norm` makes n of it, and y = n @ w.
Graph between_matmuls(const std::string& norm, int columns = 192, const std::string& more = "") {
  return graph_of(
      fmt::format("input a f32 300, 256;  input stream f32 300, {0};  weight v f32 256, {0};  "
                  "weight w f32 {0}, 72;  weight gain f32 {0};  weight shift f32 {0};  "
                  "down = matmul a v;  x = add stream down;  {1}  y = matmul n w;  {2}",
                  columns, norm, more));
}

Compilation compile_with(const Graph& graph, const std::vector<std::string>& tiles,
                         CompileOptions options = {.dtype = DType::f16}) {
  for (const std::string& tile : tiles) add_tile_setting(options.tiles.by_hand, tile);
  return compile(graph, options);
}

int64_t launches_of(const Compilation& compiled, const std::string& kind) {
  const Program& program = compiled.plan.programs[last_forward(compiled)];
  return std::ranges::count_if(program.launches, [&](const Launch& launch) {
    return compiled.plan.kernels[launch.kernel].kind == kind;
  });
}

// The error of y, where x is `scale` times a random stream plus `offset`.
double error_with(const Graph& source, const Compilation& compiled, double scale, double offset) {
  Tensors leaves = random_leaves(source, {});
  const Tensor& stream = leaves.at("stream");
  for (int64_t i = 0; i < stream.count(); ++i)
    stream.set(i, stream.as<float>()[i] * scale + offset);
  leaves["a"] = Tensor::zeros(DType::f32, leaves["a"].shape);
  const Tensor expected = run(source, {}, leaves).at("y");
  Tensors prepared = run(compiled.plan.weights, {}, leaves);
  prepared.insert(leaves.begin(), leaves.end());
  return compare(run(compiled.graphs.back(), {}, prepared).at("y"), expected).error;
}

TEST_CASE("a norm that its matmuls take has no kernel, and gives the same result") {
  for (const char* norm : {kLayerNorm, kRmsNorm}) {
    const Graph source = between_matmuls(norm);
    for (const char* arch : {"sm_90a", "sm_86"}) {
      const Compilation fused =
          compile_with(source, {"down=norm"}, {make_target(arch), DType::f16});
      CHECK(launches_of(fused, "rows") == 0);
      CHECK(launches_of(fused, "matmul") == 2);
      CHECK(error_against(source, fused, {}) < 1e-3);
    }
    const Compilation wide = compile_with(source, {"norm"}, {.dtype = DType::bf16});
    CHECK(error_against(source, wide, {}) < 8e-3);
  }
}

TEST_CASE("unasked, only a language model's small matmuls take norms") {
  // Of the five, the first follows no matmul, and the last two serve only the last token.
  const auto norms = [](const std::vector<std::string>& tiles, const CompileOptions& options) {
    const Graph gpt2 = small_gpt2(
        {{"n_layer", "2"}, {"n_embd", "768"}, {"n_head", "12"}, {"n_positions", "1024"}});
    const Plan plan = compile_with(gpt2, tiles, options).plan;
    const Program& prefill =
        plan.programs[select_call(plan, Role::prefill, {{"batch", options.max_batch}}).program];
    return std::ranges::count_if(prefill.launches, [&](const Launch& launch) {
      return plan.kernels[launch.kernel].kind == "rows";
    });
  };
  CHECK(norms({}, {}) == 1);
  CHECK(norms({}, {.max_batch = 8}) == 3);
  CHECK(norms({}, {make_target("sm_86")}) == 3);
  CHECK(norms({}, {.disabled = {"defer_norms"}}) == 3);
  CHECK(norms({"attn.out=split=1"}, {}) == 2);
  // This fits only the programs for fewer rows.
  CHECK(norms({"mlp.up=split=2"}, {}) == 1);
  CHECK(norms({"attn.out=128x96"}, {}) == 2);
  CHECK(norms({"attn.out=128x128"}, {}) == 1);
  CHECK(contains(error_of([&] { norms({"norm"}, {.disabled = {"defer_norms"}}); }), "--disable"));
  CHECK(launches_of(compile_with(between_matmuls(kLayerNorm), {}), "rows") == 1);
}

TEST_CASE("it takes a stream that is tiny, past the range of f16, off centre or constant") {
  const Graph source = between_matmuls(kLayerNorm);
  const Compilation fused = compile_with(source, {"norm"});
  CHECK(error_with(source, fused, 0.003, 0) < 1e-3);
  CHECK(error_with(source, fused, 100000, 0) < 1e-3);
  CHECK(error_with(source, fused, 1, 10) < 4e-3);
  CHECK(error_with(source, fused, 0, 0) < 1e-3);
  CHECK(error_with(source, fused, 0, 1.2345) < 1e-2);
}

TEST_CASE("projections that share a norm are served together, merged or not") {
  const Graph source = between_matmuls(
      kLayerNorm, 192, "weight u f32 192, 72;  gate = matmul n u;  z = mul gate y;  output z;");
  for (const std::set<std::string>& disabled : {std::set<std::string>{}, {"merge"}, {"fuse"}}) {
    const Compilation fused =
        compile_with(source, {"norm"}, {.dtype = DType::f16, .disabled = disabled});
    CHECK(error_against(source, fused, {}) < 2e-3);
    if (disabled.empty()) CHECK(launches_of(fused, "rows") == 0);
  }
}

TEST_CASE("a norm is left alone if more than tiled matmuls need it, or its parts are ragged") {
  for (const Graph& source :
       {between_matmuls(kLayerNorm, 200), between_matmuls(kLayerNorm, 192, "output y;  output n;"),
        between_matmuls("m = softmax x;  n = layer_norm m gain shift | `eps`: 1e-5;")})
    CHECK(contains(error_of([&] { compile_with(source, {"down=norm"}); }), "has no norm to take"));
  const CompileOptions quantized{.dtype = DType::f16, .quantize = Code::int8};
  CHECK(contains(error_of([&] { compile_with(between_matmuls(kRmsNorm), {"norm"}, quantized); }),
                 "no kernel has a norm to take"));
}

TEST_CASE("the matmul that finishes a norm is not split") {
  const Graph source = between_matmuls(kLayerNorm, 256);
  CHECK(launches_of(compile_with(source, {"y=split=2"}), "matmul") == 2);
  CHECK(contains(error_of([&] {
                   compile_with(source, {"down=norm", "y=split=2"});
                 }),
                 "since it finishes a norm"));
}

TEST_CASE("a node of the user's is not taken for a weight's column sums") {
  const Graph source = between_matmuls(
      kLayerNorm, 192,
      "weight b f32 72;  $w.column_sums = exp b;  z = add y $w.column_sums;  output z;");
  CHECK(error_against(source, compile_with(source, {"norm"}), {}) < 1e-3);
}

TEST_CASE("a matmul takes a norm or is split, as the strongest setting says") {
  const Graph source = between_matmuls(kLayerNorm, 256);
  const auto chosen = [&](const Compilation& compiled) {
    return *std::ranges::find(compiled.choices[last_forward(compiled)], "down", &TileChoice::name);
  };
  const TileChoice untuned = chosen(compile_with(source, {}));
  CHECK(untuned.has_norm);
  const CompileOptions tuned{.dtype = DType::f16,
                             .tiles = {.tuned = {{untuned.key, parse_tile("norm")}}}};
  CHECK(chosen(compile_with(source, {}, tuned)).chosen.norm);
  CHECK_FALSE(chosen(compile_with(source, {}, tuned)).is_by_hand);
  const Tile split = chosen(compile_with(source, {"down=split=2"}, tuned)).chosen;
  CHECK_FALSE(chosen(compile_with(source, {"y=split=2"}, tuned)).chosen.norm);
  CHECK((split.splits == 2 && !split.norm));
  CHECK(to_string(parse_tile("128x128,norm")) == "128x128,norm");
  CHECK(contains(error_of([] { parse_tile("split=2,norm"); }), "no whole sums"));
}

}  // namespace
}  // namespace tinyfuse::testing
