// The CPU computes long attentions and many tokens' scores in slices, with the oracle's results.
#include "engine/run/cpu_instance.h"
#include "ir/eval/compare.h"
#include "ir/eval/evaluate_slices.h"
#include "ir/read/read_graph.h"
#include "ir/sampling.h"
#include "tests/passes/graphs.h"
#include "tests/stepping.h"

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

Tensor log_probabilities(const Tensor& logits, const Tensor& targets) {
  const size_t vocabulary = logits.shape.back();
  Tensor result = Tensor::zeros(DType::f32, targets.shape);
  for (int64_t i = 0; i < targets.count(); ++i) {
    result.as<float>()[i] = log_probability({logits.as<float>() + i * vocabulary, vocabulary},
                                            targets.as<int32_t>()[i]);
  }
  return result;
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

TEST_CASE("so does one of packed rows, whose slices cut through them") {
  const Graph source = long_model({{"mask", "window"}, {"positions", "alibi"}});
  const Bindings sizes{{"batch", 3}, {"tokens", 900}};
  const Tensors leaves = random_leaves(source, sizes);
  const CpuGraphs graphs = prepare_for_cpu(source, {.max_batch = 3});
  const Graph& scorer = graphs.score.value();
  CHECK(is_sliced(scorer, {{"batch", 3}, {step::kScored, 2700}, {step::kContext, 900}},
                  nodes_of(scorer, Op::attention), 2));
  CpuInstance model(graphs, [&](const Node& leaf) { return leaves.at(leaf.name); });
  const Tensor& ids = leaves.at("ids");
  CHECK(compare(score(model, ids, ids).at(step::kLogprob),
                log_probabilities(run(source, sizes, leaves).at("logits"), ids))
            .error < 1e-5);
}

TEST_CASE("many tokens' scores in slices equal those from all the logits") {
  const Graph source =
      long_model({{"vocabulary", std::to_string(kManyTokens)}, {"heads", "1"}, {"kv_heads", "1"}});
  const Bindings sizes{{"batch", 1}, {"tokens", kTokens}, {step::kScored, kTokens}};
  const Tensors leaves = random_leaves(source, sizes);
  const CpuGraphs graphs = prepare_for_cpu(source, {});
  const Graph& scorer = graphs.score.value();
  CHECK(is_sliced(scorer, sizes, {scorer.outputs[0].node, scorer.outputs[1].node}, 1));
  CpuInstance model(graphs, [&](const Node& leaf) { return leaves.at(leaf.name); });
  const Tensor& ids = leaves.at("ids");
  const Tensor expected = log_probabilities(run(source, sizes, leaves).at("logits"), ids);
  CHECK(compare(score(model, ids, ids).at(step::kLogprob), expected).error < 1e-5);
}

}  // namespace
}  // namespace tinyfuse::testing
