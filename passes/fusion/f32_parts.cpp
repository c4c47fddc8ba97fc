// Writes the split as pointwise work, so that it can join the kernel that makes the value.
#include "passes/fusion/f32_parts.h"

#include <cmath>

namespace tinyfuse {
namespace {

constexpr const char* kSplitOp = "split_f32";

// x, moved to where rounding to bf16 gives neither an infinity nor a zero that x is not.
NodeId within_bf16(Builder& out, NodeId x) {
  using enum Pointwise;
  const auto number = [&](double value) { return out.constant(value, out[x].type); };
  const NodeId size = out.pointwise(abs, {x});
  const NodeId clamped =
      out.pointwise(min, {out.pointwise(max, {size, number(0x1p-133)}), number(0x1.fep127)});
  const NodeId is_ordinary = out.pointwise(
      logical_and,
      {out.pointwise(gt, {size, number(0)}), out.pointwise(lt, {size, number(INFINITY)})});
  const NodeId with_sign = out.pointwise(
      where, {out.pointwise(lt, {x, number(0)}), out.pointwise(neg, {clamped}), clamped});
  return out.pointwise(where, {is_ordinary, with_sign, x});
}

}  // namespace

// Six products take about a quarter of the time of plain threads on an H100. On a card whose tensor
// cores lead by less, as an RTX's do, they would take longer.
bool gains_by_parts(const Problem& matmul) {
  constexpr int64_t kLeastSide = 128;
  constexpr double kLeastWork = 1 << 24;
  constexpr double kLeastUses = 48;  // of each value that is split
  if (matmul.dtype != DType::f32 || matmul.target.tier != Tier::wgmma || matmul.encoding)
    return false;
  const auto typical = [&](const Size& size) {
    return static_cast<double>(evaluate(size, matmul.typical));
  };
  const double rows = std::ceil(typical(matmul.rows) / 64) * 64;
  const double columns = typical(matmul.columns);
  const double depth = typical(matmul.depth);
  return std::min(columns, depth) >= kLeastSide &&
         rows * columns >= kLeastUses * (rows + columns) &&
         typical(matmul.matrices) * rows * columns * depth >= kLeastWork;
}

std::vector<NodeId> split_f32(Builder& out, NodeId x) {
  const std::string name = out[x].name;
  out.source_op = kSplitOp;
  out.name = name + ".high";
  std::vector<NodeId> parts = {out.cast(within_bf16(out, x), DType::bf16)};
  for (const char* part : {".middle", ".low"}) {
    out.name = name + part;
    // Scaled up, what rounding lost stays clear of bf16's subnormals, and is still smaller than x.
    const NodeId lost = out.pointwise(Pointwise::sub, {x, out.cast(parts.back(), DType::f32)});
    x = out.pointwise(Pointwise::mul, {lost, out.constant(128.0, out[x].type)});
    parts.push_back(out.cast(x, DType::bf16));
  }
  return parts;
}

bool is_f32_split(const Node& node) { return node.source_op == kSplitOp; }

}  // namespace tinyfuse
