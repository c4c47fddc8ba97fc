// Attention through an FP8 cache, in each template. Its keys and values are ones that the cache
// holds exactly, so it must match the graph as it is written to f16's rounding.
#include "engine/weights/random.h"
#include "ir/eval/compare.h"
#include "passes/lm/lm_passes.h"
#include "tests/codegen/kernels/running.h"
#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {
namespace {

// Two heads share their keys and values, and their results are the logits.
constexpr const char* kLookedUp = R"({"format": 1, "config": {"size": 64},
  "inputs": {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}},
  "weights": {"queries": {"shape": [37, 2, "size"]}, "keys": {"shape": [37, 1, "size"]},
              "values": {"shape": [37, 1, "size"]}},
  "functions": {"by_head": {"in": ["table", "ids"], "return": {
    "op": "broadcast", "shape": ["batch", 2, "tokens", "size"], "in": [
      {"op": "transpose", "perm": [0, 2, 1, 3], "in": [{"op": "gather", "in": ["table", "ids"]}]}]}}},
  "nodes": [
    {"out": "q", "op": "by_head", "in": ["queries", "ids"]},
    {"out": "k", "op": "by_head", "in": ["keys", "ids"]},
    {"out": "v", "op": "by_head", "in": ["values", "ids"]},
    {"out": "key", "op": "iota", "size": "tokens"},
    {"out": "causal", "op": "le", "in": ["key", {"op": "reshape", "in": ["key"], "shape": ["tokens", 1]}]},
    {"out": "scores", "op": "matmul", "in": ["q", {"op": "transpose", "in": ["k"], "perm": [0, 1, 3, 2]}]},
    {"out": "masked", "op": "where", "in": ["causal", "scores", "-inf"]},
    {"out": "mix", "op": "matmul", "in": [{"op": "softmax", "in": ["masked"]}, "v"]},
    {"out": "logits", "op": "reshape", "shape": ["batch", "tokens", "2 * size"],
     "in": [{"op": "transpose", "in": ["mix"], "perm": [0, 2, 1, 3]}]}],
  "outputs": ["logits"]})";

Tensor exactly_held(const std::string& name, int64_t size, float deviation, double scale) {
  Tensor table = convert(random_floats(name, DType::f8, {37, 1, size}, 0, deviation), DType::f32);
  for (float& value : std::span(table.as<float>(), table.count()))
    value *= static_cast<float>(scale);
  return table;
}

// Appends a prompt, a few tokens and then single ones. Gives the templates that were used.
std::set<std::string> check_fp8_cache(Tier tier, int64_t size, int64_t context,
                                      const TileSettings& tiles = {}) {
  CAPTURE(size);
  const Graph graph =
      read_graph({"looked_up.json", kLookedUp, "", {{"size", std::to_string(size)}}}).graph;
  std::vector<int32_t> ids(context);
  for (int i = 0; i < context; ++i) ids[i] = (i * i / 5 + i) % 37;
  const Tensors given = {
      {"ids", make_ids(ids, {1, context})},
      {"queries", convert(random_floats("q", DType::bf16, {37, 2, size}, 0, 4e-4F), DType::f32)},
      {"keys", exactly_held("k", size, 20, kFp8KeyScale)},          // up to 555
      {"values", exactly_held("v", size, 0.05F, kFp8ValueScale)}};  // many are subnormal
  const LeafSource leaves = [&](const Node& leaf) { return given.at(leaf.name); };
  const Tensor all = evaluate(graph, {{"batch", 1}, {"tokens", context}}, leaves).at("logits");
  std::set<std::string> reached;
  const GpuInstance loaded = load_on(require_gpu(), graph,
                                     {.target = {require_gpu().capability, tier},
                                      .dtype = DType::bf16,
                                      .max_context = context,
                                      .has_fp8_cache = true,
                                      .tiles = tiles,
                                      .scores = false},
                                     leaves, &reached);
  for (const DecodeMode schedule : {DecodeMode::persistent, DecodeMode::launches}) {
    GpuInstance instance(
        loaded.loaded(), [](const std::string&) {}, schedule);
    Appender model(instance);
    for (const int64_t tokens : {context - 7, int64_t{5}, int64_t{1}, int64_t{1}}) {
      const Tensor logits =
          model.append(make_ids(std::span(ids).subspan(model.length(), tokens), {1, tokens}));
      const Tensor expected = Tensor::zeros(DType::f32, logits.shape);
      std::copy_n(all.as<float>() + (model.length() - 1) * 2 * size, 2 * size,
                  expected.as<float>());
      CHECK_MESSAGE(compare(logits, expected).error < 1e-3, "after ", model.length());
    }
  }
  return reached;
}

TEST_CASE("each attention template reads an FP8 cache") {
  const Tier best = targets_of(require_gpu())[0].tier;
  CHECK(check_fp8_cache(best, 128, 270).contains("attention_wgmma") == (best == Tier::wgmma));
  if (best >= Tier::mma) CHECK(check_fp8_cache(Tier::mma, 64, 530).contains("attention_mma"));
  CHECK(check_fp8_cache(Tier::plain, 32, 70).contains("attention_plain"));
}

}  // namespace
}  // namespace tinyfuse::testing
