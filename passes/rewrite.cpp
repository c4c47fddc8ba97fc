// Small questions about nodes, and copying graphs.
#include "passes/rewrite.h"

#include <algorithm>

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
  return simplify(graph);
}

Node substitute(Node node, const Substitution& symbols) {
  node.type.shape = substitute(node.shape(), symbols);
  node.map = substitute(node.map, symbols);
  if (node.band.low) node.band.low = substitute(*node.band.low, symbols);
  if (node.band.high) node.band.high = substitute(*node.band.high, symbols);
  return node;
}

Graph substitute(const Graph& graph, const Substitution& symbols) {
  Graph result = graph;
  for (Node& node : result.nodes) node = substitute(node, symbols);
  for (Requirement& requirement : result.requirements) {
    requirement.nonnegative = substitute(requirement.nonnegative, symbols);
  }
  return result;
}

Element behind_views(const Graph& graph, Element element) {
  while (graph[element.node].op == Op::view) {
    element = {graph[element.node].inputs[0], apply_map(graph[element.node].map, element.index)};
  }
  return element;
}

NodeId behind_views(const Graph& graph, NodeId node) {
  while (graph[node].op == Op::view) node = graph[node].inputs[0];
  return node;
}

bool is_pointwise(const Node& node, Pointwise function) {
  return node.op == Op::pointwise && node.function == function;
}
bool is_elementwise(const Node& node) { return node.op == Op::pointwise || node.op == Op::cast; }
bool is_leaf(const Node& node) {
  return node.op == Op::input || node.op == Op::weight || node.op == Op::state;
}

std::set<NodeId> chain_of(const Graph& graph, NodeId last) {
  std::set<NodeId> chain;
  for (std::vector<NodeId> pending{last}; !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (!chain.insert(id).second || !is_elementwise(graph[id])) continue;
    pending.insert(pending.end(), graph[id].inputs.begin(), graph[id].inputs.end());
  }
  return chain;
}

bool repeats_elements(const Graph& graph, const Node& view) {
  if (view.op != Op::view) return false;
  // Stepping along an axis either leaves the offset alone, or moves it only now and then.
  const Size offset = flatten(view.map, graph[view.inputs[0]].shape());
  for (int axis = 0; axis < view.type.rank(); ++axis) {
    const std::string name = axis_name(axis);
    if (view.shape()[axis] != 1 &&
        substitute(offset, {{name, 0}}) == substitute(offset, {{name, 1}}))
      return true;
  }
  return false;
}

std::vector<bool> known_at_load(const Graph& graph) {
  std::vector<bool> known(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    // Only the axes of a static shape may be left in the map.
    const Index origin = apply_map(node.map, Index(node.type.rank()));
    known[id] = node.op != Op::input && node.op != Op::state && node.op != Op::scores &&
                is_static(node.shape()) && is_static(origin) &&
                std::all_of(node.inputs.begin(), node.inputs.end(),
                            [&](NodeId input) { return known[input]; });
  }
  return known;
}

}  // namespace tinyfuse
