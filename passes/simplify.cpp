// Local rewrites that are exact, sharing of equal nodes, and removal of dead ones.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "passes/rewrite.h"

namespace tinyfuse {
namespace {

std::string key_of(const Node& node) {
  const auto bound = [](const std::optional<Size>& size) { return size ? to_string(*size) : ""; };
  return fmt::format("{} {} {} {} {} {} {} {} {} {} {} {} {} {}", name_of(node.op),
                     to_string(node.type), fmt::join(node.inputs, ","), to_string(node.value),
                     info_of(node.function).name, name_of(node.reduction), node.axis,
                     to_string(node.map), fmt::join(node.axes, ","), bound(node.band.low),
                     bound(node.band.high), node.zero_if_masked, node.paired,
                     is_leaf(node) ? node.name : "");
}

bool has_exact_reciprocal(double x) {
  int exponent = 0;
  return std::fabs(std::frexp(x, &exponent)) == 0.5 && std::abs(exponent) < 14;
}

// Beyond that a sum of i32 wraps, and is no longer what its expression says.
bool is_within_i32(const Size& size) {
  return range_of(size).min >= INT32_MIN && range_of(size).max <= INT32_MAX;
}

Graph without_dead_nodes(Graph graph) {
  std::vector<bool> live(graph.size());
  for (const Output& output : graph.outputs) live[output.node] = true;
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    for (const NodeId input : graph[id].inputs) live[input] = live[input] || live[id];
  }
  std::vector<NodeId> new_ids(graph.size());
  std::vector<Node> nodes;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!live[id]) continue;
    new_ids[id] = static_cast<NodeId>(nodes.size());
    nodes.push_back(std::move(graph.nodes[id]));
    for (NodeId& input : nodes.back().inputs) input = new_ids[input];
  }
  graph.nodes = std::move(nodes);
  for (Output& output : graph.outputs) output.node = new_ids[output.node];
  return graph;
}

}  // namespace

NodeId Simplifier::add_once(Node node) {
  // Scores belong to one attention each, so they are never shared.
  if (node.op == Op::scores) return builder.add(std::move(node));
  const auto [entry, is_new] = known_.try_emplace(key_of(node), builder.graph.size());
  if (is_new) builder.add(std::move(node));
  return entry->second;
}

NodeId Simplifier::constant(const Scalar& value, const Node& like) {
  return add_once({.op = Op::constant,
                   .type = like.type,
                   .name = like.name,
                   .source_op = like.source_op,
                   .value = convert(value, like.type.dtype)});
}

NodeId Simplifier::add_view(Node node) {
  const Node source = builder[node.inputs[0]];
  if (source.op == Op::constant) return constant(source.value, node);
  if (source.op == Op::view || source.op == Op::index) {
    node.op = source.op;
    node.map = apply_map(source.map, node.map);
    node.inputs = source.inputs;
  }
  const bool moves_nothing = node.op == Op::view &&
                             node.shape() == builder[node.inputs[0]].shape() &&
                             node.map == identity_index(node.shape());
  return moves_nothing ? node.inputs[0] : add_once(std::move(node));
}

// Frameworks index by ranges, and such a gather is a view.
NodeId Simplifier::add_gather(Node node) {
  Index map = node.map;
  for (size_t k = 0; k < node.axes.size(); ++k) {
    const std::optional<Size> position = exact_integer(builder.graph, node.inputs[k + 1]);
    const Size& size = builder[node.inputs[0]].shape()[node.axes[k]];
    if (!position || !is_within_i32(*position) || !provably_le(0, *position) ||
        !provably_le(*position + 1, size))
      return add_once(std::move(node));
    map[node.axes[k]] = *position;
  }
  node.op = Op::view;
  node.inputs.resize(1);
  node.axes.clear();
  node.map = std::move(map);
  return add_view(std::move(node));
}

NodeId Simplifier::add_pointwise(Node node) {
  const std::vector<NodeId> in = node.inputs;
  const auto number = [&](NodeId id) {
    return builder[id].op == Op::constant ? std::optional(as_double(builder[id].value))
                                          : std::nullopt;
  };
  if (std::all_of(in.begin(), in.end(), number)) {
    std::vector<Scalar> values(in.size());
    std::transform(in.begin(), in.end(), values.begin(),
                   [&](NodeId id) { return builder[id].value; });
    return constant(fold(node.function, values, node.type.dtype), node);
  }
  const std::optional<double> first = number(in.front());
  const std::optional<double> last = number(in.back());
  switch (node.function) {
    case Pointwise::where:
      if (first) return *first != 0 ? in[1] : in[2];
      break;
    case Pointwise::add:
      if (last == 0.0 && is_integer(node.type.dtype)) return in[0];
      break;
    case Pointwise::mul:
    case Pointwise::logical_and:
      if (first == 1.0) return in[1];
      if (last == 1.0) return in[0];
      break;
    case Pointwise::logical_or:
      if (first == 0.0) return in[1];
      if (last == 0.0) return in[0];
      break;
    case Pointwise::div:
      if (last && is_float(node.type.dtype) && has_exact_reciprocal(*last)) {
        node.function = Pointwise::mul;
        node.inputs[1] = constant(1 / *last, node);
        return add_pointwise(std::move(node));
      }
      break;
    case Pointwise::pow:
      if (last == 2.0) {
        node.function = Pointwise::mul;
        node.inputs[1] = in[0];
      }
      break;
    default:
      break;
  }
  return add_once(std::move(node));
}

NodeId Simplifier::add(Node node) {
  const auto is_empty = [&](NodeId id) { return element_count(builder[id].shape()) == 0; };
  if (!is_leaf(node) && element_count(node.shape()) == 0) return constant(int64_t{0}, node);
  switch (node.op) {
    case Op::view:
      return add_view(std::move(node));
    case Op::gather:
      return add_gather(std::move(node));
    case Op::pointwise:
      return add_pointwise(std::move(node));
    case Op::cast:
      if (builder[node.inputs[0]].op == Op::constant)
        return constant(builder[node.inputs[0]].value, node);
      break;
    case Op::concat:
      std::erase_if(node.inputs, is_empty);
      if (node.inputs.size() == 1) return node.inputs[0];
      break;
    case Op::matmul:
      if (is_empty(node.inputs[0])) return constant(int64_t{0}, node);
      break;
    default:
      break;
  }
  return add_once(std::move(node));
}

Graph simplify(const Graph& graph) {
  Simplifier simplifier;
  std::vector<NodeId> new_ids;
  for (Node node : graph.nodes) {
    for (NodeId& input : node.inputs) input = new_ids[input];
    new_ids.push_back(simplifier.add(std::move(node)));
  }
  Graph& result = simplifier.builder.graph;
  for (const Output& output : graph.outputs)
    result.outputs.push_back({output.name, new_ids[output.node]});
  result.requirements = graph.requirements;
  Graph alive = without_dead_nodes(std::move(result));
  verify(alive);
  return alive;
}

}  // namespace tinyfuse
