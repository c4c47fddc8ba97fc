// Replaces each attention that match_attention finds with `scores` and `attention` nodes.
#include <algorithm>
#include <numeric>

#include "passes/graph/graph_passes.h"
#include "passes/graph/match_attention.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using Guard = AttentionMatch::Guard;

constexpr int kDeepestMask = 256;  // in ops

// Whether a node is one of two constants, as a mask that is added is.
bool is_two_valued(const Graph& graph, NodeId id) {
  while (graph[id].op == Op::cast || graph[id].op == Op::view) id = graph[id].inputs[0];
  const Node& node = graph[id];
  return is_pointwise(node, Pointwise::where) && graph[node.inputs[1]].op == Op::constant &&
         graph[node.inputs[2]].op == Op::constant;
}

// Writes a match out with every value before the softmax in the one shape [..., queries, keys].
class AttentionWriter {
 public:
  AttentionWriter(const Graph& graph, Rewriter& out, const std::vector<bool>& positional,
                  const AttentionMatch& match)
      : graph_(graph),
        out_(out),
        positional_(positional),
        match_(match),
        matmul_(graph[match.matmul]),
        shape_(graph[matmul_.inputs[0]].shape()) {}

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
  NodeId expand(Element element, int depth = 0) {
    element = behind_views(graph_, element);
    const auto key = std::pair(element.node, element.index);
    if (const auto found = expanded_.find(key); found != expanded_.end()) return found->second;
    if (element == match_.product) return expanded_[key] = scores();
    Node node = graph_[element.node];
    // A mask is spelled out too, so that its band or padding can be found. One that is too long
    // stays whole.
    const bool is_mask =
        (positional_[element.node] || is_two_valued(graph_, element.node)) && depth < kDeepestMask;
    if (!is_elementwise(node) || !(is_mask || match_.between.contains(element.node)))
      return out_.view(out_.now(element.node), shape_, element.index);
    bool widened = false;
    for (NodeId& input : node.inputs) {
      const DType written = graph_[input].type.dtype;
      input = expand({input, element.index}, depth + 1);
      widened = widened || out_[input].type.dtype != written;
    }
    node.type.shape = shape_;
    if (widened) return expanded_[key] = in_f32(std::move(node));
    return expanded_[key] = out_.add(std::move(node));
  }

  // Work on scores that became f32 stays f32 up to the graph's next cast, as in any kernel.
  NodeId in_f32(Node node) {
    if (node.op == Op::cast) return out_.cast(node.inputs[0], node.type.dtype);
    for (NodeId& input : node.inputs) {
      if (is_half(out_[input].type.dtype)) input = out_.cast(input, DType::f32);
    }
    if (is_half(node.type.dtype)) node.type.dtype = DType::f32;
    return out_.add(std::move(node));
  }

  // A constant factor of Q or K moves to the scores, where it costs no pass over memory.
  NodeId scores() {
    Node node = graph_[match_.product.node];
    double scale = 1;
    node.op = Op::scores;
    node.type.shape = shape_;
    node.inputs = {factor(match_.swapped ? 1 : 0, 2, scale),
                   factor(match_.swapped ? 0 : 1, 1, scale)};
    if (scale == 1) return out_.add(std::move(node));
    node.type.dtype = DType::f32;  // without the scale, scores may not fit 16 bits
    return out_.add({.op = Op::pointwise,
                     .type = node.type,
                     .inputs = {out_.add(node), out_.constant(scale, node.type)},
                     .name = node.name,
                     .source_op = "mul",
                     .function = Pointwise::mul});
  }

  // One side of the first matmul as [..., queries or keys, head size]. A factor moves to `scale`.
  NodeId factor(int side, int from_end, double& scale) {
    const Node& product = graph_[match_.product.node];
    const int rank = graph_[product.inputs[side]].type.rank();
    Shape shape = shape_;
    shape.rbegin()[1] = shape_.rbegin()[from_end - 1];
    shape.back() = graph_[product.inputs[0]].shape().back();
    const Index axes = identity_index(shape);
    Index at = axes;
    // This side sees only one of query and key, so both can be its row.
    at.back() = axes.rbegin()[1];
    const Index element = apply_map(match_.product.index, at);
    Index map(element.end() - 2, element.end());
    map[1 - side] = axes.back();
    map.insert(map.begin(), element.begin(), element.begin() + rank - 2);
    const Unscaled source = without_scale(graph_, {product.inputs[side], map},
                                          product.type.dtype != match_.operand_type);
    scale *= source.scale;
    return out_.view(out_.now(source.element.node), shape, source.element.index);
  }

  // V as [..., keys, head size].
  NodeId values() {
    const Node& written = graph_[matmul_.inputs[1]];
    Shape shape = shape_;
    shape.rbegin()[1] = shape_.back();
    shape.back() = matmul_.shape().back();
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

  const Graph& graph_;
  Rewriter& out_;
  const std::vector<bool>& positional_;
  const AttentionMatch& match_;
  const Node& matmul_;
  Shape shape_;
  std::map<std::pair<NodeId, Index>, NodeId> expanded_;
};

// Which nodes come from an iota through pointwise work, and so may be part of a positional mask.
std::vector<bool> positional_nodes(const Graph& graph) {
  std::vector<bool> positional(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool inherits = (is_elementwise(node) || node.op == Op::view) &&
                          std::any_of(node.inputs.begin(), node.inputs.end(),
                                      [&](NodeId input) { return positional[input]; });
    positional[id] = node.op == Op::index || inherits;
  }
  return positional;
}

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

Graph recognise_attention(const Graph& graph, std::vector<std::string>& notes) {
  const auto users = users_of(graph);
  std::map<NodeId, AttentionMatch> by_result;
  std::map<NodeId, int> key_axes;
  for (const NodeId id : nodes_of(graph, Op::matmul)) {
    if (!looks_like_attention(graph, graph[id])) continue;
    const auto result = match_attention(graph, users, id);
    if (const auto* match = std::get_if<AttentionMatch>(&result)) {
      by_result.emplace(match->result, *match);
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
    const auto match = by_result.find(id);
    if (match == by_result.end()) return out.copy(id);
    return AttentionWriter(graph, out, positional, match->second).write();
  });
}

}  // namespace tinyfuse
