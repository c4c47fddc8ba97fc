// Pads K, a matmul's inner dimension, so that tensor cores can read it in packets of 8. At 1,793,
// both operands get zeros up to 1,808: a weight at load, and any other in a copy. That is a
// multiple of 16, since TMA is far slower on rows that straddle its sectors of 32 bytes.
#include <algorithm>
#include <numeric>

#include "passes/graph/graph_passes.h"

namespace tinyfuse {

namespace {

constexpr int64_t kSector = 16;

}  // namespace

void pad_operands(Builder& out, Node& matmul) {
  const Size depth = out[matmul.inputs[0]].shape().back();
  out.source_op = "pad";
  for (const int side : {0, 1}) {
    NodeId& operand = matmul.inputs[side];
    // The copy keeps K along memory, if it is so.
    std::vector<int> swapped(out[operand].type.rank());
    std::iota(swapped.begin(), swapped.end(), 0);
    std::iter_swap(swapped.end() - 1, swapped.end() - 2);
    const bool flips = side == 1 && contiguous_axis(out.graph, operand) == swapped.back();
    out.name = out[operand].name + ".padded";
    if (flips) operand = out.transpose(operand, swapped);
    TensorType zeros = out[operand].type;
    const int axis = zeros.rank() - 1 - (flips ? 0 : side);
    zeros.shape[axis] = max(ceil_div(depth, kSector), 1) * kSector - depth;
    operand = out.concat({operand, out.constant(0.0, zeros)}, axis);
    if (flips) operand = out.transpose(operand, swapped);
  }
}

Graph pad_depth(const Graph& graph) {
  constexpr int64_t kLarge = 1024;  // in rows and columns, to repay a copy that only aligns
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
    if (!is_half(left.dtype) || depth < (is_large ? kSector / 2 : kLeastPadded) ||
        depth % wanted == 0)
      return out.add(std::move(node));
    // Where neither operand runs along K, tensor cores may read them as they are.
    const bool are_transposed =
        !known[graph[id].inputs[1]] &&
        contiguous_axis(out.graph, node.inputs[0]) == left.rank() - 2 &&
        contiguous_axis(out.graph, node.inputs[1]) == out[node.inputs[1]].type.rank() - 1;
    if (!are_transposed) pad_operands(out, node);
    return out.add(std::move(node));
  });
}

}  // namespace tinyfuse
