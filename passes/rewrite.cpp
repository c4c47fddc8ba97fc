// Small questions about nodes, and copying graphs.
#include "passes/rewrite.h"

#include <algorithm>
#include <cmath>

namespace tinyfuse {
namespace {

bool holds_symbol(const Size& size) {
  const std::map<std::string, Size> variables = variables_of(size);
  return std::any_of(variables.begin(), variables.end(), [](const auto& variable) {
    return variable.second.atom()->kind == Atom::Kind::symbol;
  });
}

// Of a position and a size of one term, as in the offset of a row, if it cannot wrap.
std::optional<Size> exact_product(const Graph& graph, const Node& node, int steps) {
  const std::optional<Size> position = exact_integer(graph, node.inputs[0], steps);
  const std::optional<Size> factor = exact_integer(graph, node.inputs[1], steps);
  if (!position || !factor || factor->terms().size() > 1) return std::nullopt;
  const auto largest = [](const Size& size) {
    double sum = 0;
    for (const Size::Term& term : size.terms())
      sum += std::fabs(static_cast<double>(term.coefficient));
    const Range range = range_of(size);
    return std::max(sum, static_cast<double>(std::max(range.max, -range.min)));
  };
  const double limit = node.type.dtype == DType::i64 ? 0x1p52 : 0x1p31;
  if (largest(*position) * largest(*factor) >= limit) return std::nullopt;
  return *position * *factor;
}

// Of parts that all lie on the line that the last one does.
std::optional<Size> exact_concat(const Graph& graph, const Node& node, int steps) {
  const std::optional<Size> last = exact_integer(graph, node.inputs.back(), steps);
  if (!last) return std::nullopt;
  Index in_last = identity_index(node.shape());
  const Size last_start = node.shape()[node.axis] - graph[node.inputs.back()].shape()[node.axis];
  in_last[node.axis] = in_last[node.axis] - last_start;
  const Size whole = apply_map(*last, in_last);
  Size start;
  for (const NodeId part : node.inputs) {
    Index in_whole = identity_index(graph[part].shape());
    in_whole[node.axis] = in_whole[node.axis] + start;
    if (exact_integer(graph, part, steps) != apply_map(whole, in_whole)) return std::nullopt;
    start = start + graph[part].shape()[node.axis];
  }
  return whole;
}

// The value that an op would have if its type never rounded.
std::optional<Size> unrounded(const Graph& graph, const Node& node, int steps) {
  const double number = as_double(node.value);
  if (node.op == Op::index) return node.map[0];
  if (node.op == Op::constant && std::fabs(number) < 0x1p28 && number == std::floor(number))
    return static_cast<int64_t>(number);
  if (steps > 0 && is_pointwise(node, Pointwise::mul) && is_integer(node.type.dtype))
    return exact_product(graph, node, steps - 1);
  if (steps > 0 && node.op == Op::concat && node.inputs.size() == 2)
    return exact_concat(graph, node, steps - 1);
  const bool adds = is_pointwise(node, Pointwise::add);
  const bool negates = is_pointwise(node, Pointwise::neg) || is_pointwise(node, Pointwise::sub);
  if (steps == 0 || (node.op != Op::cast && node.op != Op::view && !adds && !negates))
    return std::nullopt;
  Size sum;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const std::optional<Size> operand = exact_integer(graph, node.inputs[i], steps - 1);
    if (!operand) return std::nullopt;
    sum = negates && i + 1 == node.inputs.size() ? sum - *operand : sum + *operand;
  }
  return node.op == Op::view ? apply_map(sum, node.map) : sum;
}

}  // namespace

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

std::optional<Element> source_of(const Graph& graph, const Element& element) {
  const Node& node = graph[element.node];
  if (node.op == Op::view) return Element{node.inputs[0], apply_map(node.map, element.index)};
  if (node.op != Op::concat) return std::nullopt;
  Index inside = element.index;
  Size& position = inside[node.axis];
  for (const NodeId part : node.inputs) {
    const Size& extent = graph[part].shape()[node.axis];
    if (provably_le(0, position) && provably_le(position + 1, extent)) return Element{part, inside};
    position = position - extent;
  }
  return std::nullopt;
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

std::optional<Size> exact_integer(const Graph& graph, NodeId id, int steps) {
  const DType dtype = graph[id].type.dtype;
  std::optional<Size> value = unrounded(graph, graph[id], steps);
  const bool is_bit = dtype == DType::boolean && graph[id].op != Op::cast;
  if (!value || is_integer(dtype) || is_bit) return value;
  const int64_t exact_to = dtype == DType::f32 ? 1 << 24 : 256;
  const Range range = range_of(*value);
  return is_float(dtype) && range.min >= -exact_to && range.max <= exact_to ? value : std::nullopt;
}

bool varies_along(const Node& node, int axis) {
  return std::any_of(node.map.begin(), node.map.end(),
                     [&](const Size& size) { return depends_on(size, axis_name(axis)); });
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

int64_t repeats_along(const Node& node, int axis, int64_t heads) {
  for (int64_t repeats = node.op == Op::view ? heads : 1; repeats > 1; --repeats) {
    if (heads % repeats != 0) continue;
    const Size group = Size::index("$group", floor_div(node.shape()[axis], repeats));
    const Size member = Size::index("$member", repeats);
    const Index map = substitute(node.map, {{axis_name(axis), group * repeats + member}});
    if (std::none_of(map.begin(), map.end(),
                     [](const Size& size) { return depends_on(size, "$member"); }))
      return repeats;
  }
  return 1;
}

std::vector<bool> known_at_load(const Graph& graph) {
  std::vector<bool> known(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    known[id] = node.op != Op::input && node.op != Op::state && node.op != Op::scores &&
                is_static(node.shape()) &&
                std::none_of(node.map.begin(), node.map.end(), holds_symbol) &&
                std::all_of(node.inputs.begin(), node.inputs.end(),
                            [&](NodeId input) { return known[input]; });
  }
  return known;
}

}  // namespace tinyfuse
