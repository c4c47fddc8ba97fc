// Rounds weights to 8 bits. Each column's largest magnitude becomes the largest code. The matmul
// multiplies by the codes, which every float type holds exactly, and its epilogue by the scales.
//
// Trained models have a few input channels (positions along K) with huge inputs and mostly tiny
// weights. Rounding to integers would wipe those out, so there each channel is first divided by its
// mean magnitude, and the kernel before the matmul multiplies by that.
//
// Nothing is rounded to 4 bits, which needs calibration data.
#include "passes/graph/quantize.h"

#include <utility>

namespace tinyfuse {
namespace {

// No channel scale is above 1, so a scaled input fits its type. This many times the mean gets 1.
constexpr double kHeaviestDepth = 16;
constexpr double kTiny = 1e-30;  // Weights may be all zeros.

}  // namespace

Quantized quantize(Builder& work, NodeId by_column, Code code) {
  using enum Pointwise;
  const auto with_number = [&](Pointwise function, NodeId x, double number) {
    return work.pointwise(function, {x, work.constant(number, work[x].type)});
  };
  // `by` has all of x's axes but one.
  const auto divide = [&](NodeId x, NodeId by, int lacking) {
    return work.pointwise(div, {x, spread(work, by, work[x].shape(), lacking)});
  };
  work.name = work[by_column].name;
  const NodeId weight = work.cast(by_column, DType::f32);
  const NodeId magnitudes = work.pointwise(abs, {weight});
  if (code == Code::fp8) {
    const NodeId largest = with_number(max, work.reduce(Reduction::max, magnitudes, 1), kTiny);
    const NodeId scales = with_number(div, largest, kLargestFp8);
    const NodeId bytes = work.add({.op = Op::encode,
                                   .type = {DType::i8, work[weight].shape()},
                                   .inputs = {divide(weight, scales, 1)},
                                   .encoding = WeightEncoding{code}});
    return {{code}, bytes, scales};
  }
  const NodeId sums = with_number(add, work.reduce(Reduction::sum, magnitudes, 0), kTiny);
  const auto depth = static_cast<double>(range_of(work[sums].shape()[0]).max);
  const NodeId heaviest =
      with_number(mul, work.reduce(Reduction::sum, sums, 0), kHeaviestDepth / depth);
  const NodeId depth_scales = with_number(min, divide(sums, heaviest, 0), 1);
  const NodeId largest = work.reduce(Reduction::max, divide(magnitudes, depth_scales, 0), 1);
  const NodeId column_scales = with_number(div, largest, 127);
  const NodeId steps = divide(divide(weight, depth_scales, 0), column_scales, 1);
  return {{code}, work.cast(steps, DType::i8), column_scales, depth_scales};
}

NodeId multiply_quantized(Builder& out, Node matmul, const Quantized& weight) {
  const auto scaled = [&](NodeId x, NodeId scales, DType to) {
    const Shape shape = out[x].shape();
    return out.cast(
        out.pointwise(Pointwise::mul, {out.cast(x, DType::f32), out.broadcast(scales, shape)}), to);
  };
  const Node left = out[matmul.inputs[0]];
  const DType result = std::exchange(matmul.type.dtype, DType::f32);
  matmul.inputs[1] = out.transpose(weight.bytes, {1, 0});
  out.source_op = "scale";
  if (weight.depth_scales >= 0) {
    const std::string name = std::exchange(out.name, out.name + ".input");
    // A left operand that has just been rounded is scaled first.
    const bool is_rounded = left.op == Op::cast && out[left.inputs[0]].type.dtype == DType::f32;
    matmul.inputs[0] = scaled(is_rounded ? left.inputs[0] : matmul.inputs[0], weight.depth_scales,
                              left.type.dtype);
    out.name = name;
  }
  if (weight.order >= 0) {
    const Shape& shape = left.shape();
    Index map = identity_index(shape);
    const NodeId positions = out.view(weight.order, shape, {std::exchange(map.back(), 0)});
    matmul.inputs[0] = out.add({.op = Op::gather,
                                .type = left.type,
                                .inputs = {matmul.inputs[0], positions},
                                .name = out.name + ".input",
                                .source_op = "gather",
                                .map = map,
                                .axes = {left.type.rank() - 1}});
  }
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

}  // namespace tinyfuse
