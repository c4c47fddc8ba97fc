// Schedules for the three matmul templates.
#include <fmt/core.h>

#include <algorithm>

#include "passes/function_builder.h"
#include "passes/schedule.h"
#include "passes/vectorise.h"
#include "passes/wgmma_tiles.h"

namespace tinyfuse {
namespace {

using Form = Function::Form;

class MatmulScheduler {
 public:
  MatmulScheduler(ProgramDraft& draft, const Group& group)
      : draft_(draft),
        builder_(draft),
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
        epilogue_(build_epilogue(builder_, group, {matmul_, left_.batch_axes})) {}

  ScheduledKernel run() {
    builder_.set_size("rows", rows_);
    builder_.set_size("columns", columns_);
    builder_.set_size("depth", depth_);
    const Template chosen = draft_.layout.templates.at(matmul_);
    const int width = chosen == Template::matmul_wgmma      ? wgmma()
                      : chosen == Template::matmul_few_rows ? few_rows()
                                                            : plain();
    builder_.set("kWidth", width);
    epilogue_.approximate = epilogue_.approximate && builder_.kernel.tier != Tier::plain;
    builder_.kernel.functions.push_back(std::move(epilogue_));
    builder_.launch.flops = builder_.launch.flops + 2 * matrices_ * rows_ * columns_ * depth_;
    return builder_.finish(graph_[matmul_].name,
                           fmt::format("{} x {}", to_string(graph_[left_.node].type),
                                       to_string(graph_[right_.node].type)));
  }

 private:
  int widen_epilogue(int width) {
    vectorise(epilogue_, variable::kColumn, columns_, width);
    return width;
  }

  // Reads an operand along whichever axis its memory runs.
  void add_plain_operand(const Operand& operand, const std::string& name, const std::string& title,
                         const char* line) {
    const Size lines = operand.rows(graph_);
    FunctionBuilder read(builder_, name, Form::vector, {variable::kMatrix, line, variable::kDepth},
                         matrices_ * lines * depth_);
    Function function = read.finish_with(read.element(
        operand.node,
        operand.index(graph_, Size::index(variable::kMatrix, matrices_), Size::index(line, lines),
                      Size::index(variable::kDepth, depth_))));
    const bool along_depth = std::none_of(function.body.begin(), function.body.end(),
                                          [&](const Instruction& instruction) {
                                            return instruction.code == Opcode::load &&
                                                   stride_of(instruction.index, line) == Size(1) &&
                                                   depends_on(instruction.index, variable::kDepth);
                                          });
    const Size& extent = along_depth ? depth_ : lines;
    vectorise(function, along_depth ? variable::kDepth : line, extent, dividing_width(extent, 4));
    builder_.set("k" + title + "AlongDepth", along_depth);
    builder_.set("k" + title + "Width", function.width);
    builder_.kernel.functions.push_back(std::move(function));
  }

  int plain() {
    builder_.use_template("matmul", "matmul_plain", "matmul_plain", Tier::plain);
    const DType accumulator = is_float(dtype_) ? DType::f32 : dtype_;
    builder_.set("Accumulator", accumulator);
    add_plain_operand(left_, "left", "Left", variable::kRow);
    add_plain_operand(right_, "right", "Right", variable::kColumn);
    builder_.kernel.threads = 256;
    builder_.kernel.shared_bytes = 2 * 16 * 68 * size_of(accumulator);
    builder_.kernel.schedule = "plain 64x64";
    builder_.launch.blocks = matrices_ * ceil_div(rows_, 64) * ceil_div(columns_, 64);
    return widen_epilogue(dividing_width(columns_, 4));
  }

  void add_prologue(int team) {
    FunctionBuilder process(builder_, "process", Form::row, {variable::kRow}, rows_ * depth_);
    const Index at = left_.index(graph_, 0, Size::index(variable::kRow, rows_),
                                 Size::index(variable::kColumn, depth_));
    if (group_.prologue >= 0) process.compute_group(draft_.fusion.groups[group_.prologue], at);
    builder_.kernel.functions.push_back(
        finish_row_function(process.finish_with(process.element(left_.node, at)), depth_, team));
  }

  int few_rows() {
    const bool tensor_cores = is_half(dtype_) && draft_.target.tier >= Tier::mma;
    builder_.use_template("matmul", "matmul_few_rows", "matmul_few_rows",
                          tensor_cores ? Tier::mma : Tier::plain);
    constexpr int kWarps = 8;
    constexpr int kMostPackets = 24;  // of weights, in a thread's registers
    const int most_rows = range_of(rows_).max == 1 ? 1 : kFewRows;
    const int64_t row_bytes = draft_.typical(depth_) * size_of(dtype_);
    const int packets = std::min(divide_up(row_bytes, kWarps * 64), kMostPackets);
    // Small blocks leave registers for the kernels behind this one to start their own loads.
    const int64_t all_groups = divide_up(draft_.typical(columns_), 8);
    const int most_groups = std::min(kMostPackets / packets, 2);
    const int groups = std::min(divide_up(all_groups, kTypicalMultiprocessors), most_groups);
    const int team = most_rows == 1 ? 32 * kWarps : 32;
    add_prologue(team);

    builder_.set("Operand", dtype_);
    builder_.set("kTensorCores", tensor_cores);
    builder_.set("kMaxRows", most_rows);
    builder_.set("kGroups", groups);
    builder_.set("kPackets", packets);
    builder_.set("kTeam", team);
    builder_.pass_buffer(draft_.buffer_of(behind_views(graph_, right_.node)), false,
                         columns_ * depth_, "weights");
    builder_.kernel.threads = 32 * kWarps;
    builder_.kernel.shared_bytes =
        static_cast<int>(512 + most_rows * (row_bytes + 64 + int64_t{kWarps} * groups * 32));
    builder_.kernel.schedule =
        fmt::format("few rows, {} columns a block{}", 8 * groups, tensor_cores ? ", mma" : "");
    const int64_t sets = divide_up(all_groups, groups);
    const int resident = most_rows == 1 && packets * groups <= 8 ? 3
                         : packets * groups <= 12                ? 2
                                                                 : 1;
    const bool walks = sets > resident * kTypicalMultiprocessors;
    builder_.set("kWalks", walks);
    builder_.kernel.blocks_per_multiprocessor = walks ? resident : 1;
    builder_.launch.blocks = walks ? min(sets, resident * Size::symbol(kMultiprocessors, 1)) : sets;
    return widen_epilogue(1);
  }

  // Deals the right operand's rows out as matmul_wgmma.cuh describes. Row e + 2 q + 8 j of each
  // group in shared memory is row e + width q + 2 j of that group in the operand.
  TensorMapArgument dealing_map(const Strided& right, int width, int tile_columns) {
    const Size row_bytes = right.row_stride * 2;
    const int span = 4 * width;
    return {draft_.buffer_of(right.source),
            {depth_, 2, 4, width / 2, floor_div(columns_, span)},
            {row_bytes, row_bytes * width, row_bytes * 2, row_bytes * span},
            {64, 2, 4, width / 2, tile_columns / span}};
  }

  int wgmma() {
    builder_.use_template("matmul", "matmul_wgmma", "matmul_wgmma", Tier::wgmma);

    const Strided left = add_start_function(builder_, left_, "left");
    const Strided right = add_start_function(builder_, right_, "right");
    int width = dividing_width(columns_, 2);
    if (right.start == 0 && provably_multiple(columns_, 16)) {
      width =
          dividing_width(floor_div(columns_, 4), packet_lanes(epilogue_, variable::kColumn, true));
    }
    widen_epilogue(width);
    const WgmmaTile tile = choose_wgmma_tile({draft_.typical(matrices_), draft_.typical(rows_),
                                              draft_.typical(columns_), draft_.typical(depth_)},
                                             epilogue_, builder_.kernel);
    builder_.pass_tensor_map(matrix_map(builder_, left_, left, tile.rows),
                             matrices_ * rows_ * depth_, "left_map");
    builder_.pass_tensor_map(width > 2 ? dealing_map(right, width, tile.columns)
                                       : matrix_map(builder_, right_, right, tile.columns),
                             matrices_ * columns_ * depth_, "right_map");

    const int stage_bytes = (tile.rows + tile.columns) * 128;
    const int stages = std::min(8, (draft_.target.max_shared_bytes() - 1024) / stage_bytes);

    builder_.set("Operand", dtype_);
    builder_.set("kTileRows", tile.rows);
    builder_.set("kTileColumns", tile.columns);
    builder_.set("kPingPong", tile.ping_pong);
    builder_.set("kStages", stages);
    builder_.set("kFetchAhead", tile.fetch_ahead);
    builder_.set_size("matrices", matrices_);
    builder_.kernel.threads = 384;
    builder_.kernel.shared_bytes = stages * stage_bytes + 1024;
    builder_.kernel.schedule =
        fmt::format("wgmma {}x{}{}", tile.rows, tile.columns, tile.ping_pong ? " ping-pong" : "");
    builder_.launch.blocks =
        min(matrices_ * ceil_div(rows_, tile.rows) * ceil_div(columns_, tile.columns),
            Size::symbol(kMultiprocessors, 1));
    return width;
  }

  ProgramDraft& draft_;
  KernelBuilder builder_;
  const Graph& graph_;
  const Group& group_;
  NodeId matmul_;
  Operand left_;
  Operand right_;
  DType dtype_;
  Size matrices_;
  Size rows_;
  Size columns_;
  Size depth_;
  Function epilogue_;
};

}  // namespace

ScheduledKernel schedule_matmul(ProgramDraft& draft, const Group& group) {
  return MatmulScheduler(draft, group).run();
}

}  // namespace tinyfuse
