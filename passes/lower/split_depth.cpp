// Applies split-K. A matmul with few rows and columns has too few tiles to fill the card. Split
// along K, the inner dimension, it becomes a batch of matmuls, which its reader adds up.
#include <algorithm>

#include "passes/graph/rewrite.h"
#include "passes/lower/matmul_tiles.h"
#include "passes/lower/split_depth.h"

namespace tinyfuse {
namespace {

// Whether a reduction reads the node through pointwise work alone, as the norm after a residual
// does. That kernel can add the parts up.
bool feeds_a_reduction(const Graph& graph, const std::vector<std::vector<NodeId>>& users, NodeId id,
                       int steps = 6) {
  return steps > 0 && std::ranges::any_of(users[id], [&](NodeId user) {
           return graph[user].op == Op::reduce ||
                  (is_elementwise(graph[user]) && feeds_a_reduction(graph, users, user, steps - 1));
         });
}

NodeId add_in_parts(Builder& out, const Node& matmul, int parts) {
  const Shape right = out[matmul.inputs[1]].shape();
  const Size rows = element_count({matmul.shape().begin(), matmul.shape().end() - 1});
  const Size depth = floor_div(right[0], parts);
  const Size& columns = right[1];
  Node batched = matmul;
  batched.type = {DType::f32, {parts, rows, columns}};
  batched.inputs = {out.transpose(out.reshape(matmul.inputs[0], {rows, parts, depth}), {1, 0, 2}),
                    out.reshape(matmul.inputs[1], {parts, depth, columns})};
  batched.remark = "Its depth is cut into a batch of parts, whose results the next kernel adds up.";
  const NodeId products = out.add(std::move(batched));
  const Index at = identity_index({rows, columns});
  NodeId sum = out.view(products, {rows, columns}, {0, at[0], at[1]});
  for (int part = 1; part < parts; ++part)
    sum = out.pointwise(Pointwise::add,
                        {sum, out.view(products, {rows, columns}, {part, at[0], at[1]})});
  return out.cast(out.reshape(sum, matmul.shape()), matmul.type.dtype);
}

}  // namespace

Graph split_depth(const Graph& graph, const Target& target, const Bindings& typical,
                  TileChooser& tiles) {
  const std::vector<std::vector<NodeId>> users = users_of(graph);
  std::vector<int> parts(graph.size(), 1);
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].paired || !is_tiled_by_weight(graph, id, target, typical)) continue;
    const MatmulWork work = work_by_weight(graph, id, target, tiles, typical);
    if (work.depth % 128 != 0) continue;
    parts[id] = tiles.choose_splits(graph[id].name, work.sizes(),
                                    rank_splits(work, !feeds_a_reduction(graph, users, id)));
  }
  if (std::ranges::count(parts, 1) == graph.size()) return graph;
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    return parts[id] == 1 ? out.copy(id) : add_in_parts(out, out.with_new_inputs(id), parts[id]);
  });
}

}  // namespace tinyfuse
