// Sinks a slice of the last tokens from the logits towards the inputs. It passes every node whose
// users all want only those tokens. In a transformer that is the last attention and all after it.
#include <algorithm>
#include <utility>

#include "ir/slice_axes.h"
#include "passes/lm/lm_passes.h"

namespace tinyfuse {
namespace {

NodeId last_along(Builder& out, NodeId x, int axis, const Size& count,
                  const std::optional<StepShape>& packed) {
  Shape shape = out[x].shape();
  const Size skipped = std::exchange(shape[axis], count) - count;
  Index map = identity_index(shape);
  if (packed && !is_uniform_along(out[x], axis)) {
    const NodeId kept = add_step_input(out, step::kKept, *packed);
    const NodeId at = out.view(kept, shape, {std::exchange(map[axis], 0)});
    return out.add({.op = Op::gather,
                    .type = {out[x].type.dtype, shape},
                    .inputs = {x, at},
                    .name = out[x].name + ".last",
                    .source_op = "gather",
                    .map = map,
                    .axes = {axis}});
  }
  map[axis] = packed ? 0 : map[axis] + skipped;
  return out.view(x, shape, map);
}

}  // namespace

Graph keep_last_tokens(const Graph& graph, const Size& count,
                       const std::optional<StepShape>& packed) {
  const NodeId logits = graph.outputs[0].node;
  std::vector<std::set<int>> wanted(graph.size());
  std::vector<std::vector<int>> passed_on(graph.size());
  wanted[logits] = {1};
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    if (wanted[id].size() == 1 && !wanted[id].contains(kWhole))
      passed_on[id] = operand_axes(graph, node, *wanted[id].begin());
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      // Queries stay whole. They leave one matmul with the keys, and attention reads them in place.
      const bool stops = passed_on[id].empty() || node.op == Op::scores;
      wanted[node.inputs[i]].insert(stops ? kWhole : passed_on[id][i]);
    }
  }

  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    if (passed_on[id].empty())
      return id == logits ? last_along(out, out.copy(id), 1, count, packed) : out.copy(id);
    const int axis = *wanted[id].begin();
    Node node = out.with_new_inputs(id);
    const Size skipped = std::exchange(node.type.shape[axis], count) - count;
    node.map = substitute(node.map, {{axis_name(axis), identity_index(node.shape())[axis]}});
    if (node.op == Op::attention)
      node.remark += (node.remark.empty() ? "" : " ") + std::string(kLastTokensRemark);
    if (packed && is_packed(node)) {
      node.inputs.back() = add_step_input(out, step::kKeptOffsets, *packed);
      if (node.op == Op::attention)
        node.inputs[2] = add_step_input(out, step::kKeptLengths, *packed);
    } else {
      if (node.band.low) node.band.low = *node.band.low + skipped;
      if (node.band.high) node.band.high = *node.band.high + skipped;
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const bool is_whole = passed_on[graph[id].inputs[i]].empty();
      if (is_whole && passed_on[id][i] != kWhole)
        node.inputs[i] = last_along(out, node.inputs[i], passed_on[id][i], count, packed);
    }
    return out.add(std::move(node));
  });
}

}  // namespace tinyfuse
