// Follows elements through views, and classifies nodes.
#include "passes/graph/queries.h"

#include <algorithm>

namespace tinyfuse {
namespace {

bool holds_symbol(const Size& size) {
  const std::map<std::string, Size> variables = variables_of(size);
  return std::any_of(variables.begin(), variables.end(), [](const auto& variable) {
    return variable.second.atom()->kind == Atom::Kind::symbol;
  });
}

}  // namespace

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
bool is_normalised(const Graph& graph, NodeId id) {
  return is_pointwise(graph[id], Pointwise::mul) &&
         std::ranges::any_of(graph[id].inputs, [&](NodeId input) {
           return is_pointwise(graph[behind_views(graph, input)], Pointwise::rsqrt);
         });
}

bool is_output(const Graph& graph, NodeId id) {
  return std::ranges::count(graph.outputs, id, &Output::node) > 0;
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

bool depends_on(const std::vector<Size>& sizes, const std::string& variable) {
  return std::ranges::any_of(sizes, [&](const Size& size) { return depends_on(size, variable); });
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
    if (!depends_on(map, "$member")) return repeats;
  }
  return 1;
}

int64_t step_along(const Size& offset, const std::string& variable, Bindings values, int64_t by) {
  constexpr int64_t kMiddling = 64;
  for (const auto& [name, each] : variables_of(offset)) {
    const Range range = range_of(each);
    const bool is_symbol = each.atom()->kind == Atom::Kind::symbol;
    values.try_emplace(name, is_symbol ? std::clamp(kMiddling, range.min, range.max) : 0);
  }
  const int64_t start = evaluate(offset, values);
  values[variable] = by;
  return std::abs(evaluate(offset, values) - start);
}

int contiguous_axis(const Graph& graph, NodeId id) {
  constexpr int kMostSteps = 16;
  const auto bulk = [&](NodeId input) {
    const Node& source = graph[behind_views(graph, input)];
    const auto is_generated = [&](NodeId each) {
      const Op op = graph[behind_views(graph, each)].op;
      return op == Op::constant || op == Op::index;
    };
    if (is_generated(input) ||
        (is_elementwise(source) && std::ranges::all_of(source.inputs, is_generated)))
      return 0.0;
    // As a real number, so that sizes with no bound still compare.
    double elements = 1;
    for (const Size& size : source.shape()) elements *= static_cast<double>(range_of(size).max);
    return elements;
  };
  Element element = behind_views(graph, {id, identity_index(graph[id].shape())});
  for (int step = 0; step < kMostSteps; ++step) {
    const Node& node = graph[element.node];
    if (!is_elementwise(node) && node.op != Op::concat) break;
    element = behind_views(graph, {std::ranges::max(node.inputs, {}, bulk), element.index});
  }
  const Size offset = flatten(element.index, graph[element.node].shape());
  int best = graph[id].type.rank() - 1;
  for (int64_t least = INT64_MAX, axis = best; axis >= 0; --axis) {
    const int64_t step = step_along(offset, axis_name(static_cast<int>(axis)));
    if (step == 0 || step >= least) continue;
    least = step;
    best = static_cast<int>(axis);
  }
  return best;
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
