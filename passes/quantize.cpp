// Trained models have a few depths whose inputs are huge and whose weights are mostly tiny.
// Rounding would wipe those out, so each depth is first divided by its mean magnitude. Then each
// column's largest magnitude becomes 127. The matmul multiplies by the integers themselves, which
// every float type holds exactly; the kernel before it applies the one scale, and its epilogue the
// other.
#include "passes/quantize.h"

#include <utility>

namespace tinyfuse {
namespace {

// No depth scale is above 1, so a scaled input fits its type. This many times the mean gets 1.
constexpr double kHeaviestDepth = 16;
constexpr double kTiny = 1e-30;  // Weights may be all zeros.

// Writes f32 arithmetic into a weight graph.
struct Work {
  Simplifier& graph;
  std::string name;

  Shape shape(NodeId id) const { return graph.builder[id].shape(); }

  NodeId add(Node node) const {
    node.name = name;
    return graph.add(std::move(node));
  }
  NodeId cast(NodeId x, DType to) const {
    return add({.op = Op::cast, .type = {to, shape(x)}, .inputs = {x}});
  }
  NodeId apply(Pointwise function, const std::vector<NodeId>& inputs) const {
    return add({.op = Op::pointwise,
                .type = {DType::f32, shape(inputs[0])},
                .inputs = inputs,
                .function = function});
  }
  NodeId apply(Pointwise function, NodeId x, double number) const {
    return apply(function,
                 {x, add({.op = Op::constant, .type = {DType::f32, shape(x)}, .value = number})});
  }
  NodeId reduce(Reduction reduction, NodeId x, int axis) const {
    Shape rest = shape(x);
    rest.erase(rest.begin() + axis);
    return add({.op = Op::reduce,
                .type = {DType::f32, rest},
                .inputs = {x},
                .reduction = reduction,
                .axis = axis});
  }
  // `by` has all of x's axes but one.
  NodeId divide(NodeId x, NodeId by, int lacking) const {
    Index map = identity_index(shape(x));
    map.erase(map.begin() + lacking);
    return apply(
        Pointwise::div,
        {x, add({.op = Op::view, .type = {DType::f32, shape(x)}, .inputs = {by}, .map = map})});
  }
};

}  // namespace

Quantized quantize(Simplifier& work, NodeId by_column) {
  using enum Pointwise;
  const Work w{work, work.builder[by_column].name};
  const NodeId weight = w.cast(by_column, DType::f32);
  const NodeId magnitudes = w.apply(abs, {weight});
  const NodeId sums = w.apply(add, w.reduce(Reduction::sum, magnitudes, 0), kTiny);
  const auto depth = static_cast<double>(range_of(w.shape(sums)[0]).max);
  const NodeId heaviest = w.apply(mul, w.reduce(Reduction::sum, sums, 0), kHeaviestDepth / depth);
  const NodeId depth_scales = w.apply(min, w.divide(sums, heaviest, 0), 1);
  const NodeId largest = w.reduce(Reduction::max, w.divide(magnitudes, depth_scales, 0), 1);
  const NodeId column_scales = w.apply(div, largest, 127);
  const NodeId steps = w.divide(w.divide(weight, depth_scales, 0), column_scales, 1);
  return {w.cast(steps, DType::i8), column_scales, depth_scales};
}

NodeId multiply_quantized(Builder& out, Node matmul, const Quantized& weight) {
  const auto scaled = [&](NodeId x, NodeId scales, DType to) {
    const Shape shape = out[x].shape();
    return out.cast(
        out.pointwise(Pointwise::mul, {out.cast(x, DType::f32), out.broadcast(scales, shape)}), to);
  };
  const Node left = out[matmul.inputs[0]];
  const DType result = std::exchange(matmul.type.dtype, DType::f32);
  out.source_op = "dequantize";
  const std::string name = std::exchange(out.name, out.name + ".widened");
  const NodeId widened = out.transpose(out.cast(weight.values, left.type.dtype), {1, 0});
  out.name = name + ".input";
  out.source_op = "scale";
  // A left operand that has just been rounded is scaled first.
  const bool is_rounded = left.op == Op::cast && out[left.inputs[0]].type.dtype == DType::f32;
  matmul.inputs = {
      scaled(is_rounded ? left.inputs[0] : matmul.inputs[0], weight.depth_scales, left.type.dtype),
      widened};
  out.name = name;
  return scaled(out.add(std::move(matmul)), weight.column_scales, result);
}

std::vector<bool> find_heads(const Graph& graph) {
  std::vector<bool> reaches(graph.size());
  for (const Output& output : graph.outputs) reaches[output.node] = true;
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    if (!reaches[id] || graph[id].op == Op::matmul || graph[id].op == Op::attention) continue;
    for (const NodeId input : graph[id].inputs) reaches[input] = true;
  }
  return reaches;
}

NodeId behind_dequantizing(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  return node.op == Op::cast && graph[node.inputs[0]].type.dtype == DType::i8 ? node.inputs[0] : id;
}

}  // namespace tinyfuse
