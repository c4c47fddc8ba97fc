// The CPU computes long attentions and many tokens' scores in slices, with the oracle's results.
#include "engine/run/cpu_instance.h"
#include "ir/eval/compare.h"
#include "ir/eval/evaluate_slices.h"
#include "ir/eval/sampling.h"
#include "ir/read/read_graph.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

constexpr int64_t kTokens = 1450;  // of which four heads have just over a slice's scores
constexpr int64_t kManyTokens = 5900;

Graph long_model(Settings settings) {
  settings.insert({{"longest", "1500"}, {"layers", "1"}, {"width", "16"}});
  return read_graph({"model.json", source_file("tests/passes/language_model.json"), "", settings})
      .graph;
}

bool is_sliced(const Graph& graph, const Bindings& sizes, const std::vector<NodeId>& results,
               int axis) {
  return cpu::find_sliced_group(graph, sizes, results, axis,
                                [&](NodeId id) { return is_leaf(graph[id]); })
      .has_value();
}

TEST_CASE("a long attention in slices equals the whole") {
  const Bindings sizes{{"batch", 1}, {"tokens", kTokens}};
  for (const Settings& settings : {Settings{{"mask", "window"}, {"positions", "alibi"}},
                                   Settings{{"mask", "finite"}, {"kv_heads", "2"}}}) {
    const Graph source = long_model(settings);
    const Graph fused = prepare_for_cpu(source, {}).forward;
    CHECK(is_sliced(fused, sizes, nodes_of(fused, Op::attention), 2));
    CHECK(error_against(source, fused, sizes) < 1e-5);
  }
}

TEST_CASE("many tokens' scores in slices equal those from all the logits") {
  const Graph source =
      long_model({{"vocabulary", std::to_string(kManyTokens)}, {"heads", "1"}, {"kv_heads", "1"}});
  const Bindings sizes{{"batch", 1}, {"tokens", kTokens}, {scoring::kScored, kTokens}};
  const Tensors leaves = random_leaves(source, sizes);
  const CpuGraphs graphs = prepare_for_cpu(source, {});
  const Graph& scorer = graphs.score.value();
  CHECK(is_sliced(scorer, sizes, {scorer.outputs[0].node, scorer.outputs[1].node}, 1));
  CpuInstance model(graphs, [&](const Node& leaf) { return leaves.at(leaf.name); });
  const Tensor& ids = leaves.at("ids");
  const Tensor logits = run(source, sizes, leaves).at("logits");
  const Tensor expected = Tensor::zeros(DType::f32, {1, kTokens});
  for (int64_t i = 0; i < kTokens; ++i) {
    expected.as<float>()[i] =
        log_probability({logits.as<float>() + i * kManyTokens, kManyTokens}, ids.as<int32_t>()[i]);
  }
  CHECK(compare(model.score(ids, ids).at(scoring::kLogprob), expected).error < 1e-5);
}

}  // namespace
}  // namespace tinyfuse::testing
