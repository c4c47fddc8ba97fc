// Walks and prints graphs.
#include "ir/graph.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace tinyfuse {
namespace {

std::string attributes_of(const Node& node) {
  switch (node.op) {
    case Op::constant:
      return " " + to_string(node.value);
    case Op::index:
    case Op::view:
      return " " + to_string(node.map);
    case Op::gather:
    case Op::scatter:
    case Op::cache_write:
      return fmt::format(" {} axes={}{}{}{}", to_string(node.map), fmt::join(node.axes, ","),
                         node.from_end ? "" : " from_end=false",
                         node.combines ? fmt::format(" by={}", name_of(node.reduction)) : "",
                         node.any_order ? " any_order" : "");
    case Op::concat:
    case Op::reduce:
    case Op::scan:
      return fmt::format(" axis={}", node.axis);
    case Op::attention:
    case Op::attention_backward:
      return (node.op == Op::attention ? "" : fmt::format(" for {}", name_of(node.gradient))) +
             (node.band.low ? " low=" + to_string(*node.band.low) : "") +
             (node.band.high ? " high=" + to_string(*node.band.high) : "") +
             (node.mask_fill ? fmt::format(" mask_fill={}", *node.mask_fill) : "") +
             (node.zero_if_masked ? " zero_if_masked" : "");
    default:
      return node.encoding ? " " + to_string(*node.encoding) : "";
  }
}

}  // namespace

std::string_view name_of(Op op) {
  constexpr std::array<std::string_view, 20> kNames = {
      "input",     "weight",      "state",   "constant",    "index",
      "pointwise", "cast",        "view",    "gather",      "concat",
      "reduce",    "scan",        "scatter", "matmul",      "scores",
      "attention", "cache_write", "encode",  "log_sum_exp", "attention_backward"};
  return kNames[static_cast<int>(op)];
}

std::string_view name_of(Reduction reduction) {
  constexpr std::array<std::string_view, 4> kNames = {"reduce_sum", "reduce_max", "reduce_min",
                                                      "argmax"};
  return kNames[static_cast<int>(reduction)];
}

std::string_view name_of(Gradient gradient) {
  constexpr std::array<std::string_view, 4> kNames = {"queries", "keys", "values",
                                                      "keys and values"};
  return kNames[static_cast<int>(gradient)];
}

bool is_elementwise(const Node& node) { return node.op == Op::pointwise || node.op == Op::cast; }

bool is_leaf(const Node& node) {
  return node.op == Op::input || node.op == Op::weight || node.op == Op::state;
}

bool is_write(const Node& node) { return node.op == Op::scatter || node.op == Op::cache_write; }

bool is_attention(const Node& node) {
  return node.op == Op::attention || node.op == Op::attention_backward;
}

bool is_packed(const Node& node) {
  return (node.op == Op::scores && node.inputs.size() == 3) ||
         (node.op == Op::attention && node.inputs.size() == 4);
}

bool varies_along(const Node& node, int axis) {
  const std::string name = axis_name(axis);
  return std::ranges::any_of(node.map, [&](const Size& size) { return depends_on(size, name); });
}

TensorType stored_type(const Node& node) {
  return node.op == Op::weight && node.encoding ? node.encoding->stored_type(node.type) : node.type;
}

std::vector<NodeId> nodes_of(const Graph& graph, Op op) {
  std::vector<NodeId> found;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].op == op) found.push_back(id);
  }
  return found;
}

std::vector<std::vector<NodeId>> users_of(const Graph& graph) {
  std::vector<std::vector<NodeId>> users(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId input : graph[id].inputs) users[input].push_back(id);
  }
  return users;
}

std::string to_string(const Graph& graph) {
  std::string text;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    std::string call(node.op == Op::pointwise ? info_of(node.function).name
                     : node.op == Op::reduce  ? name_of(node.reduction)
                                              : name_of(node.op));
    if (!node.inputs.empty()) call += fmt::format("(%{})", fmt::join(node.inputs, ", %"));
    text += fmt::format("%{} = {}{} : {}  # {}\n", id, call, attributes_of(node),
                        to_string(node.type), node.name);
  }
  for (const Output& output : graph.outputs)
    text += fmt::format("output {} = %{}\n", output.name, output.node);
  return text;
}

}  // namespace tinyfuse
