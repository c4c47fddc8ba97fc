// Moves work on weights alone, and costly tables such as those of rotary positions, into the graph
// that runs once at load. A matmul's weight gets the one layout that every template reads: each
// column's values side by side.
#include <algorithm>

#include "passes/graph/graph_passes.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

// The weights that a value is made from.
struct Origin {
  int64_t largest = 0;  // in elements; 0 if there is none
  std::string name;     // of the first
};

int64_t count_of(const Node& node) { return element_count(node.shape()).constant().value_or(0); }

constexpr int64_t kAlwaysSmall = 1 << 20;  // elements
constexpr int64_t kLargestTable = 1 << 24;

bool is_costly(const Node& node) {
  constexpr int kCheap = 4;
  return node.op == Op::matmul ||
         (node.op == Op::pointwise && info_of(node.function).cost > kCheap);
}

Origin origin_of(const Node& node, const std::vector<Origin>& earlier) {
  Origin origin;
  for (const NodeId input : node.inputs) {
    const auto& [largest, name] = earlier[input];
    origin.largest =
        node.op == Op::concat ? origin.largest + largest : std::max(origin.largest, largest);
    if (origin.name.empty()) origin.name = name;
  }
  const int64_t count = count_of(node);
  // Padding is part of its weight.
  if (node.op == Op::concat && count <= 2 * origin.largest)
    origin.largest = std::max(origin.largest, count);
  // A table counts as a weight from here on.
  if (node.op == Op::weight || (is_costly(node) && count <= kLargestTable))
    return {std::max({count, origin.largest, int64_t{1}}), node.name};
  return origin;
}

}  // namespace

bool has_oversized_table(const Graph& graph) {
  const std::vector<bool> known = known_at_load(graph);
  std::vector<Origin> origins(graph.size());
  std::vector<bool> from_inputs(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    from_inputs[id] = node.op == Op::input ||
                      std::ranges::any_of(node.inputs, [&](NodeId x) { return from_inputs[x]; });
    if (known[id]) origins[id] = origin_of(node, origins);
    if (!from_inputs[id] && is_costly(node) &&
        range_of(element_count(node.shape())).min > std::max(origins[id].largest, kAlwaysSmall))
      return true;
  }
  return false;
}

std::string WeightGraph::publish(NodeId node, const std::string& wanted_name) {
  const auto [entry, is_new] = published_.try_emplace(node);
  if (is_new) {
    // Names that start with $ are kept for what later passes add.
    entry->second = claim_name((wanted_name.starts_with('$') ? "_" : "") + wanted_name, names_);
    work_.builder.graph.outputs.push_back({entry->second, node});
  }
  return entry->second;
}

std::optional<Quantized> WeightGraph::encoded(NodeId by_column, bool is_head) {
  const auto [kept, is_new] = kept_.try_emplace(by_column);
  if (is_new) kept->second = keep_codes(work_.builder, by_column, encodings_.stored);
  if (kept->second) return kept->second;
  const TensorType type = work_.builder[by_column].type;
  const std::optional<Code>& code = encodings_.quantize;
  if (!code || (is_head && encodings_.spares_head) || !is_float(type.dtype) ||
      !WeightEncoding{*code}.suits(type.shape[1].constant().value_or(0)))
    return std::nullopt;
  if (!quantized_.contains(by_column))
    quantized_[by_column] = quantize(work_.builder, by_column, *code);
  return quantized_[by_column];
}

Graph WeightGraph::hoist_from(const Graph& graph) {
  const std::vector<bool> known = known_at_load(graph);
  std::vector<NodeId> in_work(graph.size(), -1);
  std::vector<Origin> origins(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!known[id]) continue;
    Node node = graph[id];
    origins[id] = origin_of(node, origins);
    for (NodeId& input : node.inputs) input = in_work[input];
    in_work[id] = work_.add(std::move(node));
  }

  // A view costs nothing where it is used, and a result far larger than its weights is a broadcast.
  const auto is_worth_storing = [&](NodeId id) {
    const int64_t largest = origins[id].largest;
    return largest > 0 && count_of(graph[id]) <= std::max(largest, kAlwaysSmall);
  };
  // Each candidate becomes a weight node here. Those still in use afterwards are published.
  std::vector<std::pair<NodeId, std::string>> candidates;
  Rewriter out(graph);
  const auto candidate = [&](NodeId work, NodeId id, const char* suffix = "") {
    candidates.emplace_back(work, origins[id].name + suffix);
    return out.leaf(Op::weight, std::to_string(candidates.size() - 1), work_.builder[work].type);
  };
  const std::vector<bool> is_head = find_heads(graph);
  Graph result = out.rewrite([&](NodeId id) {
    if (is_worth_storing(id) && graph[id].op != Op::view) return candidate(in_work[id], id);
    Node node = out.with_new_inputs(id);
    if (node.op == Op::matmul && is_worth_storing(graph[id].inputs[1]) &&
        out[node.inputs[1]].type.rank() == 2) {
      const NodeId right = graph[id].inputs[1];
      const Shape shape{graph[right].shape()[1], graph[right].shape()[0]};
      const Index axes = identity_index(shape);
      const NodeId by_column = work_.add({.op = Op::view,
                                          .type = {graph[right].type.dtype, shape},
                                          .inputs = {in_work[right]},
                                          .name = origins[right].name,
                                          .map = {axes[1], axes[0]}});
      if (std::optional<Quantized> parts = encoded(by_column, is_head[id])) {
        parts->bytes = candidate(parts->bytes, right);
        out.graph.nodes[parts->bytes].type = work_.builder[by_column].type;
        out.graph.nodes[parts->bytes].encoding = parts->encoding;
        parts->column_scales = candidate(parts->column_scales, right, ".column_scales");
        if (parts->depth_scales >= 0)
          parts->depth_scales = candidate(parts->depth_scales, right, ".depth_scales");
        if (parts->order >= 0) parts->order = candidate(parts->order, right, ".order");
        return multiply_quantized(out, std::move(node), *parts);
      }
      node.inputs[1] = out.transpose(candidate(by_column, right), {1, 0});
    }
    return out.add(std::move(node));
  });
  for (const NodeId id : nodes_of(result, Op::weight)) {
    const auto& [work, name] = candidates[std::stoul(result[id].name)];
    result.nodes[id].name = publish(work, name);
  }
  return simplify(std::move(result));
}

}  // namespace tinyfuse
