// Keeps the residual of a post-norm network, such as BERT, in 16 bits. There a norm's result is
// both a matmul's operand and the next residual, so one rounded copy can serve as both, and the sum
// that the norm reads is needed nowhere else. Neither accumulates from layer to layer, as a
// pre-norm residual does. PyTorch in 16 bits rounds such a layer's values more often.
#include <algorithm>

#include "passes/graph/graph_passes.h"

namespace tinyfuse {

Graph narrow_residuals(const Graph& graph, DType dtype) {
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  const auto is_matmul = [&](NodeId id) { return graph[id].op == Op::matmul; };
  std::set<NodeId> rounded;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!is_normalised(graph, id) || graph[id].type.dtype != DType::f32 ||
        std::ranges::none_of(users[id], is_matmul) || std::ranges::all_of(users[id], is_matmul))
      continue;
    rounded.insert(id);
    for (const NodeId centred : graph[id].inputs) {
      if (!is_pointwise(graph[centred], Pointwise::sub)) continue;
      const NodeId sum = graph[centred].inputs[0];
      const auto is_the_norms = [&](NodeId user) {
        return user == centred || graph[user].op == Op::reduce;
      };
      if (std::ranges::all_of(users[sum], is_the_norms)) rounded.insert(sum);
    }
  }
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    const NodeId copy = out.copy(id);
    out.source_op.clear();  // these casts are not the source's
    return rounded.contains(id) ? out.cast(out.cast(copy, dtype), DType::f32) : copy;
  });
}

}  // namespace tinyfuse
