// Copies graphs, and adds the views that several passes need.
#include "passes/graph/rewrite.h"

#include <algorithm>
#include <numeric>

namespace tinyfuse {

Node Rewriter::with_new_inputs(NodeId old) const {
  Node node = source_[old];
  for (NodeId& input : node.inputs) input = now(input);
  return node;
}

Graph Rewriter::finish() {
  for (const Output& output : source_.outputs)
    graph.outputs.push_back({output.name, now(output.node)});
  graph.requirements = source_.requirements;
  return simplify(std::move(graph));
}

Node substitute(Node node, const Substitution& symbols) {
  node.type.shape = substitute(node.shape(), symbols);
  node.map = substitute(node.map, symbols);
  if (node.band.low) node.band.low = substitute(*node.band.low, symbols);
  if (node.band.high) node.band.high = substitute(*node.band.high, symbols);
  return node;
}

Graph substitute(Graph graph, const Substitution& symbols) {
  for (Node& node : graph.nodes) node = substitute(std::move(node), symbols);
  for (Requirement& requirement : graph.requirements)
    requirement.nonnegative = substitute(requirement.nonnegative, symbols);
  return graph;
}

NodeId spread(Builder& out, NodeId x, const Shape& shape, int axis) {
  Index map = identity_index(shape);
  map.erase(map.begin() + axis);
  return out.view(x, shape, map);
}

NodeId swap_last_axes(Builder& out, NodeId x) {
  std::vector<int> axes(out[x].type.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::iter_swap(axes.end() - 1, axes.end() - 2);
  return out.transpose(x, axes);
}

}  // namespace tinyfuse
