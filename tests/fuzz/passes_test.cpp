// Random graphs through the passes: every rewritten graph must agree with the oracle.
#include "ir/eval/evaluate.h"
#include "passes/compile.h"
#include "passes/graph/graph_passes.h"
#include "tests/fuzz/random_graph.h"
#include "tests/testing.h"

namespace tinyfuse::fuzz {
namespace {

std::string check_graph(const RandomCase& test, const Oracle& oracle, const Graph& graph,
                        const Tensors& weights) {
  verify(graph);
  const auto leaves = [&](const Node& node) {
    return (node.op == Op::input ? test.inputs : weights).at(node.name);
  };
  return find_mismatch(test, evaluate(graph, oracle.sizes, leaves), oracle.outputs);
}

std::string check_target(const RandomCase& test, const Oracle& oracle, const Target& target) {
  const Compilation compiled = compile(oracle.graph, {.target = target});
  const Tensors weights = evaluate(compiled.plan.weights, {}, leaves_of(test));
  bool served = false;
  for (size_t i = 0; i < compiled.graphs.size(); ++i) {
    const Program& program = compiled.plan.programs[i];
    bool serves = program.role == Role::forward;
    for (const Size& condition : program.conditions) {
      serves = serves && evaluate(condition, oracle.sizes) >= 0;
    }
    if (!serves) continue;
    served = true;
    for (const Launch& launch : program.launches) {
      const bool is_first = &launch == program.launches.data();
      if ((launch.nodes.empty() && launch.notes.empty()) || launch.boundary.empty() != is_first)
        return launch.name + " does not say what it computes, or why";
    }
    const bool fused = !nodes_of(compiled.graphs[i], Op::attention).empty();
    if (fused != test.fuses_attention.value_or(fused)) {
      if (fused) return "a near miss was taken for attention";
      const std::vector<std::string>& notes = compiled.plan.notes;
      return "attention was not recognised" + (notes.empty() ? "" : ": " + notes[0]);
    }
    std::string fault = check_graph(test, oracle, compiled.graphs[i], weights);
    if (!fault.empty()) return fault;
  }
  return served ? "" : "no program serves these sizes";
}

TEST_CASE("the passes keep the meaning of random graphs") {
  std::set<std::string> covered;
  const auto check = [&](const RandomCase& test, const Oracle& oracle) {
    covered.insert(test.covers.begin(), test.covers.end());
    for (const Tier tier : {Tier::wgmma, Tier::plain}) {
      const std::string fault = check_target(test, oracle, make_target("sm_90a", tier));
      if (!fault.empty()) return fmt::format("tier {}: {}", name_of(tier), fault);
    }
    const Graph analysed = prepare_for_cpu(oracle.graph, {}).forward;
    std::string fault = check_graph(test, oracle, analysed, test.weights);
    if (!fault.empty()) return "for the CPU: " + fault;
    if (nodes_of(analysed, Op::attention).empty()) return fault;
    fault = check_graph(test, oracle, spell_out_attention(analysed, oracle.graph), test.weights);
    return fault.empty() ? fault : "with attention written out again: " + fault;
  };
  const std::vector<uint64_t> seeds = seeds_to_run(1000);
  for (const uint64_t seed : seeds) {
    const std::string report = check_seed(seed, check);
    CHECK_MESSAGE(report.empty(), report);
  }
  if (seeds.size() >= 1000) CHECK(missing_from(covered) == "");
}

}  // namespace
}  // namespace tinyfuse::fuzz
