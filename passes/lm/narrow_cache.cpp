// Keeps a step's keys and values in FP8.
//
// FP8 is a float, so its relative error is the same over four decimal orders. A scale has only to
// put the values in that range, and one constant for keys and one for values do so at no cost: the
// first joins the softmax's own, and the second the epilogue. A value that is still too large
// becomes NaN, which fails its prompt, where saturating would give a wrong text.
//
// The queries become f16 whatever the model's type, since that is what cards widen FP8 to.
#include <cmath>

#include "passes/lm/lm_passes.h"

namespace tinyfuse {
namespace {

// Replaces the cast that rounds a value, which may lie beneath a view, by convert(the value in
// f32).
template <class Convert>
NodeId recast(Builder& out, NodeId id, Convert convert) {
  const Node node = out[id];
  if (node.op == Op::view && out[node.inputs[0]].op == Op::cast)
    return out.view(recast(out, node.inputs[0], convert), node.shape(), node.map);
  out.name = node.name;
  const bool is_rounded = node.op == Op::cast && out[node.inputs[0]].type.dtype == DType::f32;
  return convert(is_rounded ? node.inputs[0] : out.cast(id, DType::f32));
}

NodeId times(Builder& out, NodeId x, double factor) {
  return factor == 1 ? x : out.pointwise(Pointwise::mul, {x, out.constant(factor, out[x].type)});
}

NodeId encode(Builder& out, NodeId x, double scale) {
  const TensorType type = out[x].type;
  const NodeId scaled = times(out, x, 1 / scale);
  const NodeId fits = out.pointwise(
      Pointwise::le, {out.pointwise(Pointwise::abs, {scaled}), out.constant(kLargestFp8, type)});
  return out.cast(out.pointwise(Pointwise::where, {fits, scaled, out.constant(double{NAN}, type)}),
                  DType::f8);
}

}  // namespace

Graph narrow_cache(const Graph& step) {
  std::map<NodeId, double> scales;  // of each cache_write, and of the op that reads it
  std::set<NodeId> narrowed;
  for (NodeId id = 0; id < step.size(); ++id) {
    if (step[id].op != Op::scores && step[id].op != Op::attention) continue;
    const NodeId read = step[id].inputs[1];
    const NodeId write = step[read].inputs[0];
    scales[id] = scales[write] = step[id].op == Op::scores ? kFp8KeyScale : kFp8ValueScale;
    narrowed.insert({step[write].inputs[0], write, read});
  }
  Rewriter out(step);
  return out.rewrite([&](NodeId id) {
    out.source_op.clear();  // this work is not the source's
    Node node = out.with_new_inputs(id);
    if (node.op == Op::cache_write) {
      node.inputs[1] =
          recast(out, node.inputs[1], [&](NodeId x) { return encode(out, x, scales.at(id)); });
    }
    if (narrowed.contains(id)) node.type.dtype = DType::f8;
    if (node.op != Op::scores && node.op != Op::attention) return out.add(std::move(node));
    if (node.op == Op::scores)
      node.inputs[0] =
          recast(out, node.inputs[0], [&](NodeId x) { return out.cast(x, DType::f16); });
    node.type.dtype = DType::f32;
    out.name = node.name;
    return out.cast(times(out, out.add(std::move(node)), scales.at(id)), step[id].type.dtype);
  });
}

}  // namespace tinyfuse
