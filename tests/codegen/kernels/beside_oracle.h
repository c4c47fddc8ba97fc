// Runs a graph's kernels beside the oracle.
#pragma once

#include "engine/weights/random.h"
#include "ir/eval/compare.h"
#include "tests/codegen/kernels/running.h"
#include "tests/fuzz/random_graph.h"
#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {

// Checks the output "y" on each tier, and gives the templates and tiers that were used.
inline std::set<std::string> check_graph(
    const std::string& text, const Bindings& sizes, DType coarsest,
    const std::function<void(Tensors&)>& amend = {},
    const std::vector<Target>& targets = targets_of(require_gpu()),
    const TileSettings& tiles = {}) {
  const Gpu gpu = require_gpu();
  const Graph graph = read(text);
  Tensors inputs = random_inputs(graph, sizes);
  if (amend) amend(inputs);
  for (const NodeId id : nodes_of(graph, Op::weight))
    inputs[graph[id].name] = random_weight(graph, id);
  const LeafSource leaves = [&](const Node& leaf) { return inputs.at(leaf.name); };
  const Tensor expected = evaluate(graph, sizes, leaves).at("y");
  std::set<std::string> reached;
  for (const Target& target : targets) {
    const Difference difference =
        compare(load_on(gpu, graph, {.target = target, .tiles = tiles}, leaves, &reached)
                    .run(inputs)
                    .at("y"),
                expected);
    CHECK_MESSAGE(difference.error <= fuzz::tolerance_of(coarsest), name_of(target.tier),
                  " tier: ", difference.description, " in ", text);
  }
  return reached;
}

// The same, with every kernel of one tier on a tile such as "128x64".
inline void check_tile(const std::string& text, const Bindings& sizes, Tier tier,
                       const std::string& tile) {
  CAPTURE(tile);
  check_graph(text, sizes, DType::f16, {}, {{require_gpu().capability, tier}},
              {{{"", parse_tile(tile)}}});
}

inline bool is_hopper() { return require_gpu().capability == 90; }

}  // namespace tinyfuse::testing
