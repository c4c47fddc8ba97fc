// Finds the gathers that kernels may read only in part, by walking back from the outputs.
#include "passes/fusion/positions.h"

#include <algorithm>
#include <span>

#include "ir/plan/texts.h"
#include "passes/fusion/invert_view.h"
#include "passes/graph/queries.h"

namespace tinyfuse {
namespace {

bool is_always_computed(const Node& node) {
  return node.op == Op::matmul || node.op == Op::scores || is_attention(node) ||
         node.op == Op::reduce || node.op == Op::scan || is_write(node);
}

// Whether a node that is computed everywhere reads all of an operand.
bool reads_all(const Graph& graph, const Node& node, size_t operand) {
  if (node.op == Op::attention_backward || (node.op == Op::attention && operand == 0))
    return node.band == Band{};
  if (operand > 0) return true;
  if (node.op != Op::view) return node.op != Op::gather;
  const Shape& source = graph[node.inputs[0]].shape();
  const auto inverse = invert_view(without_broadcast(node), source, {identity_index(source)});
  return inverse && tidy_guard(inverse->guard).empty();
}

}  // namespace

bool is_own_position(const Graph& graph, NodeId position) {
  const Node& node = graph[behind_views(graph, position)];
  if (node.op == Op::input)
    return node.name.starts_with('$') && node.name != step::kIds && node.name != step::kTargets &&
           node.name != texts::kTypeIds;
  // A padded row's tokens end at its last.
  if (is_pointwise(node, Pointwise::min)) return is_own_position(graph, node.inputs[0]);
  if (is_pointwise(node, Pointwise::add))
    return graph[node.inputs[1]].op == Op::index && is_own_position(graph, node.inputs[0]);
  if (node.op != Op::gather) return false;
  // Only order_scatters takes a maximum, which is of the numbers of its own updates.
  const Node& table = graph[node.inputs[0]];
  if (table.op == Op::scatter && table.combines && table.reduction == Reduction::max) return true;
  if (!is_own_position(graph, node.inputs[1])) return false;
  // A token's place in its page is looked up in a table of remainders.
  const bool is_slot = table.op == Op::index && table.type.rank() == 1 &&
                       table.shape()[0] == Size::symbol(step::kContext) &&
                       table.map[0] == mod(identity_index(table.shape())[0], step::kPageTokens);
  return is_slot || is_own_position(graph, node.inputs[0]);
}

std::vector<bool> find_gathers_read_in_part(const Graph& graph) {
  std::vector<bool> in_part(graph.size());
  std::vector<bool> after_gather(graph.size());  // the nodes that it is worth asking about
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    in_part[id] = node.op == Op::gather && !is_own_position(graph, node.inputs[1]);
    after_gather[id] = in_part[id] || (!is_always_computed(node) &&
                                       std::ranges::any_of(
                                           node.inputs, [&](NodeId x) { return after_gather[x]; }));
  }
  std::vector<bool> is_whole(graph.size());
  for (const Output& output : graph.outputs) is_whole[output.node] = true;
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    in_part[id] = in_part[id] && !is_whole[id];
    if (!is_whole[id] && !is_always_computed(node)) continue;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const NodeId input = node.inputs[i];
      is_whole[input] = is_whole[input] || (after_gather[input] && reads_all(graph, node, i));
    }
  }
  return in_part;
}

std::vector<NodeId> find_late_lookups(const Graph& graph) {
  constexpr int kMostProducts = 3;
  constexpr int kLongestChain = 24;
  std::vector<int> steps(graph.size());  // from the inputs
  std::vector<bool> reads_input(graph.size());
  std::vector<NodeId> late;
  for (NodeId id = 0, products = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    products += node.op == Op::matmul ? 1 : 0;
    reads_input[id] = node.op == Op::input;
    const bool is_cheap = is_elementwise(node) || node.op == Op::view || node.op == Op::concat ||
                          node.op == Op::gather || is_leaf(node) || node.op == Op::constant ||
                          node.op == Op::index;
    steps[id] = is_cheap ? 0 : kLongestChain;
    for (const NodeId input : node.inputs) {
      steps[id] = std::min(std::max(steps[id], steps[input] + 1), kLongestChain);
      reads_input[id] = reads_input[id] || reads_input[input];
    }
    const auto is_known_at_once = [&](NodeId position) {
      return steps[position] < kLongestChain && reads_input[position] &&
             !is_own_position(graph, position);
    };
    if ((node.op == Op::gather || node.op == Op::scatter) && products > kMostProducts &&
        std::ranges::all_of(std::span(node.inputs).last(node.axes.size()), is_known_at_once))
      late.push_back(id);
  }
  return late;
}

Node without_broadcast(Node view) {
  for (int axis = 0; axis < view.type.rank(); ++axis) {
    if (!varies_along(view, axis)) view.type.shape[axis] = min(view.shape()[axis], 1);
  }
  return view;
}

}  // namespace tinyfuse
