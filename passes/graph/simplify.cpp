// Simplifies a graph: applies exact local rewrites, shares equal nodes and removes dead ones.
#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>

#include "passes/graph/rewrite.h"

namespace tinyfuse {
namespace {

// All that tells one node's value from another's. Floats go by their bits.
auto identity_of(const Node& node) {
  const auto* whole = std::get_if<int64_t>(&node.value);
  const int64_t bits = whole != nullptr ? *whole : std::bit_cast<int64_t>(as_double(node.value));
  return std::tuple_cat(
      std::tie(node.inputs, node.op),
      std::tuple(is_leaf(node) ? std::string_view(node.name) : "", bits),
      std::tie(node.function, node.reduction, node.axis, node.axes, node.mask_fill, node.from_end,
               node.combines, node.any_order, node.zero_if_masked, node.gradient, node.paired,
               node.type.dtype, node.type.shape, node.map, node.band.low, node.band.high,
               node.encoding));
}

bool is_empty(const Node& node) { return std::ranges::count(node.shape(), Size()) > 0; }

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
  nodes.reserve(std::count(live.begin(), live.end(), true));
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

bool Simplifier::ByValue::operator()(NodeId a, NodeId b) const {
  // Their inputs tell most nodes apart, and are far quicker to compare.
  if (const auto order = (*graph)[a].inputs <=> (*graph)[b].inputs; order != 0) return order < 0;
  return identity_of((*graph)[a]) < identity_of((*graph)[b]);
}

NodeId Simplifier::add_once(Node node) {
  const NodeId id = builder.add(std::move(node));
  // Scores belong to one attention each, so they are never shared.
  if (builder[id].op == Op::scores) return id;
  const auto [first, is_new] = known_.insert(id);
  if (!is_new) builder.graph.nodes.pop_back();
  return *first;
}

NodeId Simplifier::constant(const Scalar& value, const Node& like) {
  return add_once({.op = Op::constant,
                   .type = like.type,
                   .name = like.name,
                   .source_op = like.source_op,
                   .value = convert(value, like.type.dtype)});
}

NodeId Simplifier::add_view(Node node) {
  const Node& source = builder[node.inputs[0]];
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
  if (!is_leaf(node) && is_empty(node)) return constant(int64_t{0}, node);
  switch (node.op) {
    case Op::view:
      return add_view(std::move(node));
    case Op::gather:
      return add_gather(std::move(node));
    case Op::pointwise:
      return add_pointwise(std::move(node));
    case Op::cast: {
      const Node& from = builder[node.inputs[0]];
      if (from.op == Op::constant) return constant(from.value, node);
      // 16 bits come back from f32 unchanged.
      if (from.op == Op::cast && from.type.dtype == DType::f32 && is_half(node.type.dtype) &&
          builder[from.inputs[0]].type == node.type)
        return from.inputs[0];
      break;
    }
    case Op::concat:
      std::erase_if(node.inputs, [&](NodeId part) { return is_empty(builder[part]); });
      if (node.inputs.size() == 1) return node.inputs[0];
      break;
    case Op::matmul:
      if (is_empty(builder[node.inputs[0]])) return constant(int64_t{0}, node);
      break;
    default:
      break;
  }
  return add_once(std::move(node));
}

Graph simplify(Graph graph) {
  Simplifier simplifier;
  simplifier.builder.graph.nodes.reserve(graph.size());
  std::vector<NodeId> new_ids;
  for (Node& node : graph.nodes) {
    for (NodeId& input : node.inputs) input = new_ids[input];
    new_ids.push_back(simplifier.add(std::move(node)));
  }
  Graph& result = simplifier.builder.graph;
  for (const Output& output : graph.outputs)
    result.outputs.push_back({output.name, new_ids[output.node]});
  result.requirements = std::move(graph.requirements);
  Graph alive = without_dead_nodes(std::move(result));
  verify(alive);
  return alive;
}

}  // namespace tinyfuse
