// Writes each attention as matmul, mask, softmax, matmul, with its scores in memory.
#include <cmath>

#include "passes/graph/graph_passes.h"

namespace tinyfuse {
namespace {

// The logits in f32, and -inf outside the band.
NodeId masked(Rewriter& out, const Node& attention) {
  out.source_op = "where";
  NodeId logits = out.cast(attention.inputs[0], DType::f32);
  const TensorType type = out[logits].type;
  const TensorType positions{DType::i32, type.shape};
  const Index at = identity_index(type.shape);
  const NodeId first = attention.inputs.size() == 3
                           ? out.view(attention.inputs[2], type.shape, {at.begin(), at.end() - 2})
                           : out.constant(int64_t{0}, positions);
  for (const auto& [edge, within] : {std::pair(attention.band.low, Pointwise::ge),
                                     std::pair(attention.band.high, Pointwise::le)}) {
    if (!edge) continue;
    const NodeId ahead = out.index(at.back() - at.end()[-2] - *edge, positions);
    logits = out.pointwise(Pointwise::where, {out.pointwise(within, {ahead, first}), logits,
                                              out.constant(-double{INFINITY}, type)});
  }
  return logits;
}

NodeId softmax(Rewriter& out, NodeId logits, const Node& attention) {
  out.source_op = "softmax";
  const TensorType type = out[logits].type;
  const int keys = type.rank() - 1;
  const auto of_row = [&](Reduction reduction, NodeId x) {
    return spread(out, out.reduce(reduction, x, keys), type.shape, keys);
  };
  NodeId top = of_row(Reduction::max, logits);
  if (attention.mask_fill) {
    const NodeId is_near_fill =
        out.pointwise(Pointwise::lt, {top, out.constant(attention.least_top(), type)});
    top = out.pointwise(Pointwise::where, {is_near_fill, out.constant(double{NAN}, type), top});
  }
  const NodeId raised =
      out.pointwise(Pointwise::exp, {out.pointwise(Pointwise::sub, {logits, top})});
  const NodeId weights = out.pointwise(Pointwise::div, {raised, of_row(Reduction::sum, raised)});
  if (!attention.zero_if_masked) return weights;
  const NodeId is_masked =
      out.pointwise(Pointwise::eq, {top, out.constant(-double{INFINITY}, type)});
  return out.pointwise(Pointwise::where, {is_masked, out.constant(0.0, type), weights});
}

}  // namespace

Graph spell_out_attention(const Graph& graph, const Graph& source) {
  // For each matmul, the names of its left operand and of what that is made from.
  std::map<std::string, std::pair<std::string, std::string>> names;
  for (const NodeId id : nodes_of(source, Op::matmul)) {
    const Node& left = source[behind_views(source, source[id].inputs[0])];
    const Node* before = &left;
    while (before->name == left.name && !before->inputs.empty())
      before = &source[before->inputs[0]];
    names[source[id].name] = {left.name, before->name};
  }
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    Node node = out.with_new_inputs(id);
    const bool reads_fp8 = (node.op == Op::scores || node.op == Op::attention) &&
                           out[node.inputs[1]].type.dtype == DType::f8;
    if (reads_fp8) node.inputs[1] = out.cast(node.inputs[1], DType::f16);
    if (node.op == Op::scores) {
      node.op = Op::matmul;
      node.inputs[1] = swap_last_axes(out, node.inputs[1]);
    }
    if (node.op != Op::attention) return out.add(node);
    const auto [of_softmax, of_mask] =
        names.try_emplace(node.name, node.name, node.name).first->second;
    const NodeId values = node.inputs[1];
    out.name = of_mask;
    const NodeId logits = masked(out, node);
    out.name = of_softmax;
    const NodeId weights = softmax(out, logits, node);
    return out.add({.op = Op::matmul,
                    .type = node.type,
                    .inputs = {out.cast(weights, out[values].type.dtype), values},
                    .name = node.name,
                    .source_op = "matmul",
                    .remark = node.remark});
  });
}

}  // namespace tinyfuse
