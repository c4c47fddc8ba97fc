// A product of a few dozen rows by a deep, narrow weight has too few tiles to fill the card. Cut
// along its depth, it becomes a batch of shallower ones, and whatever reads it adds those up.
#include "passes/choose_templates.h"
#include "passes/graph_passes.h"
#include "passes/schedule.h"

namespace tinyfuse {
namespace {

constexpr int kTile = 64;
constexpr int kLeastDepth = 512;  // of a part; below it, the kernel's fixed costs are most of it

int count_parts(const Graph& graph, NodeId id, const Bindings& typical) {
  const Node& node = graph[id];
  if (node.op != Op::matmul || node.paired || node.type.dtype != DType::f32) return 1;
  const Node& right = graph[node.inputs[1]];
  if (graph[behind_views(graph, node.inputs[1])].op != Op::weight || right.type.rank() != 2 ||
      !is_half(right.type.dtype))
    return 1;
  const int64_t depth = evaluate(right.shape()[0], typical);
  const int64_t tiles =
      int64_t{divide_up(evaluate(operands_of(graph, id)[0].rows(graph), typical), kTile)} *
      divide_up(evaluate(right.shape()[1], typical), kTile);
  for (const int parts : {8, 4, 3, 2}) {
    if (depth % (int64_t{parts} * kTile) == 0 && depth / parts >= kLeastDepth &&
        tiles * parts <= kTypicalMultiprocessors)
      return parts;
  }
  return 1;
}

}  // namespace

Graph split_depth(const Graph& graph, const Bindings& typical) {
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    const int parts = count_parts(graph, id, typical);
    if (parts == 1) return out.copy(id);
    const Node node = out.with_new_inputs(id);
    const Size rows = operands_of(graph, id)[0].rows(graph);
    const Size depth = floor_div(out[node.inputs[1]].shape()[0], parts);
    const Size columns = node.shape().back();
    Node batched = node;
    batched.type.shape = {parts, rows, columns};
    batched.inputs = {out.transpose(out.reshape(node.inputs[0], {rows, parts, depth}), {1, 0, 2}),
                      out.reshape(node.inputs[1], {parts, depth, columns})};
    const NodeId products = out.add(std::move(batched));
    const Index at = identity_index({rows, columns});
    NodeId sum = out.view(products, {rows, columns}, {0, at[0], at[1]});
    for (int part = 1; part < parts; ++part)
      sum = out.pointwise(Pointwise::add,
                          {sum, out.view(products, {rows, columns}, {part, at[0], at[1]})});
    return out.reshape(sum, node.shape());
  });
}

}  // namespace tinyfuse
