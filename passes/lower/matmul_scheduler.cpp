// Sets the sizes, the encoding and the epilogue that the matmul templates share.
#include "passes/lower/matmul_scheduler.h"

#include "support/format.h"
#include "support/names.h"

namespace tinyfuse {

MatmulScheduler::MatmulScheduler(KernelBuilder& builder, const Group& group)
    : draft_(builder.draft),
      builder_(builder),
      graph_(builder_.graph),
      group_(group),
      matmul_(group.members[0]),
      left_(operands_of(graph_, matmul_)[0]),
      right_(operands_of(graph_, matmul_)[1]),
      dtype_(graph_[left_.node].type.dtype),
      matrices_(element_count(left_.batch_shape(graph_))),
      rows_(left_.rows(graph_)),
      columns_(right_.rows(graph_)),
      depth_(left_.columns(graph_)),
      cases_(reduces()
                 ? build_part_epilogue(builder_, group)
                 : std::vector{build_epilogue(builder_, group, {matmul_, left_.batch_axes})}) {
  // A prologue needs whole rows.
  if (builder_.kernel.origin->streams_weights && group_.prologue < 0)
    parts_ =
        parts_of_stage(problem_of(graph_, graph_[matmul_], draft_.target, draft_.program.typical));
  builder_.set_size("rows", rows_);
  builder_.set_size("columns", columns_);
  builder_.set_size("depth", in_halves(part_depth(), dtype_));
}

ScheduledKernel MatmulScheduler::finish(int width) {
  // For codegen/kernels/matmul/encoded.cuh.
  if (const std::optional<WeightEncoding> encoded = encoding()) {
    const int64_t depth = range_of(graph_[weight()].shape()[1]).max;
    builder_.set("kBits", encoded->bits());
    builder_.set("Code", encoded->code == Code::fp8 ? DType::f8 : DType::i8);
    builder_.set("kGroupLength", static_cast<int>(encoded->group));
    builder_.set("kCodeBytes", static_cast<int>(depth * encoded->bits() / 8));
    builder_.set("kColumnBytes", static_cast<int>(encoded->column_bytes(depth, dtype_)));
  }
  if (!group_.kept.empty()) add_row_values(builder_, group_);
  const bool is_coarse = is_narrow(dtype_) && builder_.kernel.tier != Tier::plain;
  epilogue_.approximate = epilogue_.approximate && is_coarse;
  if (reduces()) {
    for (Function& each : cases_) each.fast_exp = is_coarse;
    // The threads that hold a part: a quad on tensor cores, and else a row of patches.
    add_part_epilogue(builder_, std::move(cases_), builder_.kernel.tier == Tier::plain ? 16 : 4,
                      width);
  } else {
    add_epilogue(builder_, std::move(epilogue_), group_, columns_, width);
  }
  builder_.launch.flops = builder_.launch.flops + 2 * matrices_ * rows_ * columns_ * depth_;
  const auto describe = [&](const Operand& operand) {
    const Node& source = graph_[behind_views(graph_, operand.node)];
    return fmt::format("{}: {}{}", without_layer(source.name), to_string(graph_[operand.node].type),
                       source.encoding ? " as " + to_string(*source.encoding) : "");
  };
  return builder_.finish(graph_[matmul_].name,
                         fmt::format("left {}, right {}", describe(left_), describe(right_)));
}

}  // namespace tinyfuse
