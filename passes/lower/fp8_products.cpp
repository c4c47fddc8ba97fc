// Rounds the left operand of such a matmul to FP8 too. Each row gets a scale of its own, which
// makes its largest magnitude FP8's, and which the epilogue undoes. Only a norm's kernel has whole
// rows, and so can do that work. After a gate it would also lose more accuracy.
#include "passes/lower/fp8_products.h"

#include <algorithm>
#include <utility>

#include "passes/graph/operands.h"
#include "passes/graph/rewrite.h"

namespace tinyfuse {
namespace {

bool follows_norm(const Graph& graph, NodeId id, int steps = 12) {
  const Node& node = graph[id];
  if (node.op == Op::reduce) return true;
  return steps > 0 && (is_elementwise(node) || node.op == Op::view) &&
         std::ranges::any_of(node.inputs,
                             [&](NodeId x) { return follows_norm(graph, x, steps - 1); });
}

// With fewer rows, reading the weight takes longer than multiplying by it.
bool gains_by_fp8(const Graph& graph, NodeId id, const Bindings& typical) {
  constexpr int64_t kLeastRows = 256;
  if (graph[id].op != Op::matmul) return false;
  const Node& weight = graph[behind_views(graph, graph[id].inputs[1])];
  return weight.encoding == WeightEncoding{Code::fp8} && is_half(weight.type.dtype) &&
         provably_multiple(weight.shape()[1], 32) && follows_norm(graph, graph[id].inputs[0]) &&
         evaluate(operands_of(graph, id)[0].rows(graph), typical) >= kLeastRows;
}

NodeId add_in_fp8(Builder& out, Node matmul) {
  using enum Pointwise;
  const int axis = matmul.type.rank() - 1;
  const auto number = [&](double value, NodeId like) {
    return out.constant(value, out[like].type);
  };
  const auto by_row = [&](NodeId x, NodeId factors) {
    return out.pointwise(mul, {x, spread(out, factors, Shape(out[x].shape()), axis)});
  };
  const std::string name = std::exchange(out.name, out[matmul.inputs[0]].name + ".fp8");
  out.source_op = "quantize";
  const NodeId x = out.cast(matmul.inputs[0], DType::f32);
  NodeId largest = out.reduce(Reduction::max, out.pointwise(abs, {x}), axis);
  largest = out.pointwise(max, {largest, number(1e-30, largest)});
  const NodeId inverse = out.pointwise(div, {number(kLargestFp8, largest), largest});
  const NodeId codes = out.cast(by_row(x, inverse), DType::f8);
  out.name += ".scales";
  const NodeId scales = out.pointwise(mul, {largest, number(1 / kLargestFp8, largest)});

  out.name = name;
  out.source_op = "scale";
  Node weight = out[behind_views(out.graph, matmul.inputs[1])];
  weight.type.dtype = DType::f8;
  matmul.inputs = {codes, out.transpose(out.add(std::move(weight)), {1, 0})};
  return by_row(out.add(std::move(matmul)), scales);
}

}  // namespace

Graph multiply_in_fp8(const Graph& graph, const Bindings& typical) {
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    return gains_by_fp8(graph, id, typical) ? add_in_fp8(out, out.with_new_inputs(id))
                                            : out.copy(id);
  });
}

}  // namespace tinyfuse
