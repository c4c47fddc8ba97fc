// Replaces each attention that match_attention finds with `scores` and `attention` nodes.
#include <algorithm>
#include <numeric>

#include "passes/graph/graph_passes.h"
#include "passes/graph/logits_writer.h"
#include "passes/graph/match_attention.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using Guard = AttentionMatch::Guard;

class AttentionWriter : LogitsWriter {
 public:
  AttentionWriter(const Graph& graph, Rewriter& out, const std::vector<bool>& positional,
                  const AttentionMatch& match)
      : LogitsWriter(graph, out, positional, match), match_(match), matmul_(graph[match.matmul]) {}

  NodeId write() {
    const NodeId logits = expand(match_.logits);
    const NodeId rows = values();
    const Node attention{.op = Op::attention,
                         .type = matmul_.type,
                         .inputs = {logits, rows},
                         .source_op = "attention",
                         .zero_if_masked = match_.guard == Guard::masked_rows};
    return match_.guard == Guard::nan ? without_nan_weights(attention) : out_.add(attention);
  }

 private:
  // V as [..., keys, head size].
  NodeId values() {
    const Node& written = graph_[matmul_.inputs[1]];
    const Shape shape = rows_for(match_.shape, Side::keys, matmul_.shape().back());
    Element source = behind_views(graph_, {matmul_.inputs[1], identity_index(written.shape())});
    if (written.type.dtype != match_.operand_type) source.node = graph_[source.node].inputs[0];
    return out_.broadcast(out_.view(out_.now(source.node), written.shape(), source.index), shape);
  }

  // A softmax gives NaN to a whole row or to none of it, and such a row of zeros gives the sum of
  // 0 * V. That sum is itself NaN wherever V makes any row's result NaN, so it covers both.
  NodeId without_nan_weights(const Node& attention) {
    const TensorType& type = attention.type;
    const NodeId rows = out_.cast(attention.inputs[1], type.dtype);
    const NodeId zeros =
        out_.pointwise(Pointwise::mul, {rows, out_.constant(0.0, out_[rows].type)});
    const NodeId sums = out_.reduce(Reduction::sum, zeros, type.rank() - 2);
    const NodeId result = out_.add(attention);
    return out_.pointwise(Pointwise::where,
                          {out_.pointwise(Pointwise::ne, {result, result}),
                           spread(out_, sums, type.shape, type.rank() - 2), result});
  }

  const AttentionMatch& match_;
  const Node& matmul_;
};

// The gathers that the logits are made of, such as a bias by relative position, each with its axis
// that follows the key, if that is not the last.
void find_crosswise_gathers(const Graph& graph, const AttentionMatch& match,
                            std::map<NodeId, int>& key_axes) {
  const std::string key = axis_name(graph[graph[match.matmul].inputs[0]].type.rank() - 1);
  std::set<NodeId> seen;
  for (std::vector<Element> pending{match.logits};
       !pending.empty() && seen.size() < kDeepestMask;) {
    const auto [id, index] = behind_views(graph, pending.back());
    pending.pop_back();
    if (!seen.insert(id).second) continue;
    if (is_elementwise(graph[id])) {
      for (const NodeId input : graph[id].inputs) pending.push_back({input, index});
    } else if (graph[id].op == Op::gather) {
      const auto follows_key = [&](const Size& position) { return depends_on(position, key); };
      const auto axis = std::ranges::find_if(index, follows_key);
      if (axis != index.end() && !follows_key(index.back()))
        key_axes.emplace(id, axis - index.begin());
    }
  }
}

// The same values, made with this axis last. If they are stored, a tile then loads whole rows.
NodeId gather_with_axis_last(Rewriter& out, Node gather, int axis) {
  std::vector<int> order(gather.type.rank());
  std::iota(order.begin(), order.end(), 0);
  std::vector<int> back = order;
  std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
  std::rotate(back.begin() + axis, back.end() - 1, back.end());
  for (NodeId& positions : std::span(gather.inputs).subspan(1))
    positions = out.transpose(positions, order);
  gather.type.shape = out[gather.inputs[1]].shape();
  Index old_axes = identity_index(gather.type.shape);
  std::rotate(old_axes.begin() + axis, old_axes.end() - 1, old_axes.end());
  gather.map = apply_map(gather.map, old_axes);
  return out.transpose(out.add(std::move(gather)), back);
}

}  // namespace

Graph recognise_attention(const Graph& graph, std::vector<std::string>& notes,
                          bool allows_log_sums) {
  const auto users = users_of(graph);
  std::map<NodeId, AttentionMatch> by_result;
  std::map<NodeId, Element> log_sums;  // as elements of the log-sum-exp of a result
  std::map<NodeId, int> key_axes;
  for (const NodeId id : nodes_of(graph, Op::matmul)) {
    if (!looks_like_attention(graph, graph[id])) continue;
    const auto result = match_attention(graph, users, id, allows_log_sums);
    if (const auto* match = std::get_if<AttentionMatch>(&result)) {
      by_result.emplace(match->result, *match);
      if (match->log_sums)
        log_sums[match->log_sums->node] = {match->result, match->log_sums->index};
      find_crosswise_gathers(graph, *match, key_axes);
    } else {
      notes.push_back(fmt::format("\"{}\" looks like attention but is not fused: {}.",
                                  graph[id].name, std::get<std::string>(result)));
    }
  }
  const std::vector<bool> positional = positional_nodes(graph);
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    if (const auto axis = key_axes.find(id); axis != key_axes.end())
      return gather_with_axis_last(out, out.with_new_inputs(id), axis->second);
    if (const auto found = log_sums.find(id); found != log_sums.end()) {
      const NodeId attention = out.now(found->second.node);
      const Shape& shape = out[attention].shape();
      const NodeId rows = out.add({.op = Op::log_sum_exp,
                                   .type = {DType::f32, {shape.begin(), shape.end() - 1}},
                                   .inputs = {attention}});
      return out.view(rows, graph[id].shape(), found->second.index);
    }
    const auto match = by_result.find(id);
    if (match == by_result.end()) return out.copy(id);
    return AttentionWriter(graph, out, positional, match->second).write();
  });
}

}  // namespace tinyfuse
