// Sinks a slice of the last token from the logits towards the inputs. It passes every node whose
// users all want only that token, which in a transformer is everything after the last attention.
#include <algorithm>
#include <utility>

#include "passes/graph_passes.h"

namespace tinyfuse {
namespace {

// For each operand of a node that is wanted only at the end of `axis`, the axis at whose end that
// operand is wanted, or kWhole. Empty if the slice cannot pass the node.
constexpr int kWhole = -1;

std::vector<int> operand_axes(const Graph& graph, const Node& node, int axis) {
  if (is_elementwise(node) || (node.op == Op::concat && node.axis != axis))
    return std::vector(node.inputs.size(), axis);
  if (node.op == Op::reduce) return {axis + (axis >= node.axis ? 1 : 0)};
  if (node.op == Op::matmul && graph[node.inputs[1]].type.rank() == 2 &&
      axis < node.type.rank() - 1)
    return {axis, kWhole};
  if (node.op != Op::view) return {};
  const auto moves = [&](const Size& size) { return depends_on(size, axis_name(axis)); };
  const auto source =
      static_cast<int>(std::find_if(node.map.begin(), node.map.end(), moves) - node.map.begin());
  const bool passes = std::count_if(node.map.begin(), node.map.end(), moves) == 1 &&
                      node.map[source] == identity_index(node.shape())[axis] &&
                      graph[node.inputs[0]].shape()[source] == node.shape()[axis];
  return passes ? std::vector{source} : std::vector<int>{};
}

NodeId last_along(Builder& out, NodeId x, int axis) {
  Shape shape = out[x].shape();
  const Size last = std::exchange(shape[axis], 1) - 1;
  Index map = identity_index(shape);
  map[axis] = last;
  return out.view(x, shape, map);
}

}  // namespace

Graph keep_last_token(const Graph& graph) {
  const NodeId logits = graph.outputs[0].node;
  std::vector<std::set<int>> wanted(graph.size());
  std::vector<std::vector<int>> passed_on(graph.size());
  wanted[logits] = {1};
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    if (wanted[id].size() == 1 && !wanted[id].contains(kWhole))
      passed_on[id] = operand_axes(graph, node, *wanted[id].begin());
    for (size_t i = 0; i < node.inputs.size(); ++i)
      wanted[node.inputs[i]].insert(passed_on[id].empty() ? kWhole : passed_on[id][i]);
  }

  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    if (passed_on[id].empty())
      return id == logits ? last_along(out, out.copy(id), 1) : out.copy(id);
    const int axis = *wanted[id].begin();
    Node node = out.with_new_inputs(id);
    node.type.shape[axis] = 1;
    node.map = substitute(node.map, {{axis_name(axis), 0}});
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const bool is_whole = passed_on[graph[id].inputs[i]].empty();
      if (is_whole && passed_on[id][i] != kWhole)
        node.inputs[i] = last_along(out, node.inputs[i], passed_on[id][i]);
    }
    return out.add(std::move(node));
  });
}

}  // namespace tinyfuse
