// Pads K, a matmul's inner dimension, so that tensor cores can read it in packets of 8. At 1,793,
// both operands get zeros up to 1,808: a weight at load, and any other in a copy. That is a
// multiple of 16, since TMA is far slower on rows that straddle its sectors of 32 bytes.
#include "passes/graph/graph_passes.h"

namespace tinyfuse {

Graph pad_depth(const Graph& graph) {
  constexpr int64_t kSector = 16;
  constexpr int64_t kLarge = 1024;     // in rows and columns, to repay a copy that only aligns
  constexpr int64_t kLeastDepth = 64;  // below it, plain threads take no longer than the copy
  const std::vector<bool> known = known_at_load(graph);
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    Node node = out.with_new_inputs(id);
    if (node.op != Op::matmul || known[id]) return out.add(std::move(node));
    const TensorType left = out[node.inputs[0]].type;
    const int64_t depth = left.shape.back().constant().value_or(0);
    const bool is_large =
        provably_le(kLarge, node.shape().back()) &&
        provably_le(kLarge, element_count({left.shape.begin(), left.shape.end() - 1}));
    const int64_t wanted = is_large ? kSector : kSector / 2;
    if (!is_half(left.dtype) || depth < kLeastDepth || depth % wanted == 0)
      return out.add(std::move(node));
    out.source_op = "pad";
    for (const int side : {0, 1}) {
      NodeId& operand = node.inputs[side];
      TensorType zeros = out[operand].type;
      const int axis = zeros.rank() - 1 - side;
      zeros.shape[axis] = kSector - depth % kSector;
      out.name = out[operand].name + ".padded";
      operand = out.concat({operand, out.constant(0.0, zeros)}, axis);
    }
    return out.add(std::move(node));
  });
}

}  // namespace tinyfuse
