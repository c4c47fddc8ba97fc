// Spells out the work between a product and its logits, with masks and constant factors.
#include "passes/graph/logits_writer.h"

#include <algorithm>

#include "passes/graph/match_attention.h"

namespace tinyfuse {
namespace {

// Whether a node is one of two constants, as a mask that is added is.
bool is_two_valued(const Graph& graph, NodeId id) {
  while (graph[id].op == Op::cast || graph[id].op == Op::view) id = graph[id].inputs[0];
  const Node& node = graph[id];
  return is_pointwise(node, Pointwise::where) && graph[node.inputs[1]].op == Op::constant &&
         graph[node.inputs[2]].op == Op::constant;
}

}  // namespace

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

NodeId LogitsWriter::expand(Element element, int depth) {
  element = behind_views(graph_, element);
  const auto key = std::pair(element.node, element.index);
  if (const auto found = expanded_.find(key); found != expanded_.end()) return found->second;
  if (element == found_.product.element) return expanded_[key] = scores();
  Node node = graph_[element.node];
  // A mask is spelled out too, so that its band or padding can be found. One that is too long
  // stays whole.
  const bool is_mask =
      (positional_[element.node] || is_two_valued(graph_, element.node)) && depth < kDeepestMask;
  if (!is_elementwise(node) || !(is_mask || found_.between.contains(element.node)))
    return out_.view(out_.now(element.node), found_.shape, element.index);
  bool widened = false;
  for (NodeId& input : node.inputs) {
    const DType written = graph_[input].type.dtype;
    input = expand({input, element.index}, depth + 1);
    widened = widened || out_[input].type.dtype != written;
  }
  node.type.shape = found_.shape;
  if (widened) return expanded_[key] = in_f32(std::move(node));
  return expanded_[key] = out_.add(std::move(node));
}

// Work on scores that became f32 stays f32 up to the graph's next cast, as in any kernel.
NodeId LogitsWriter::in_f32(Node node) {
  if (node.op == Op::cast) return out_.cast(node.inputs[0], node.type.dtype);
  for (NodeId& input : node.inputs) {
    if (is_half(out_[input].type.dtype)) input = out_.cast(input, DType::f32);
  }
  if (is_half(node.type.dtype)) node.type.dtype = DType::f32;
  return out_.add(std::move(node));
}

// A constant factor of Q or K moves to the scores, where it costs no pass over memory.
NodeId LogitsWriter::scores() {
  Node node = graph_[found_.product.element.node];
  double scale = 1;
  node.op = Op::scores;
  node.type.shape = found_.shape;
  node.inputs = {factor(Side::queries, scale), factor(Side::keys, scale)};
  if (scale == 1) return out_.add(std::move(node));
  node.type.dtype = DType::f32;  // without the scale, scores may not fit 16 bits
  return out_.add({.op = Op::pointwise,
                   .type = node.type,
                   .inputs = {out_.add(node), out_.constant(scale, node.type)},
                   .name = node.name,
                   .source_op = "mul",
                   .function = Pointwise::mul});
}

// One side of the product as [..., queries or keys, head size]. A factor moves to `scale`.
NodeId LogitsWriter::factor(Side side, double& scale) {
  const Node& product = graph_[found_.product.element.node];
  const Unscaled source =
      without_scale(graph_, factor_of(graph_, found_.product, found_.shape, side),
                    product.type.dtype != found_.operand_type);
  scale *= source.scale;
  return out_.view(out_.now(source.element.node),
                   rows_for(found_.shape, side, graph_[product.inputs[0]].shape().back()),
                   source.element.index);
}

}  // namespace tinyfuse
