// Schedules for the three matmul templates.
#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "passes/function_builder.h"
#include "passes/schedule.h"
#include "passes/tune.h"
#include "passes/vectorise.h"

namespace tinyfuse {
namespace {

using Form = Function::Form;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct WgmmaTile {
  int rows;
  int columns;
  bool ping_pong;
};

// The tile that finishes first, counting whole waves. A tile's time is its products or its loads,
// whichever is longer, and then its epilogue unless ping-pong hides that behind the next tile.
WgmmaTile choose_tile(int64_t matrices, int64_t rows, int64_t columns, int64_t depth) {
  constexpr std::array<WgmmaTile, 6> kTiles = {{{128, 192, true},
                                                {128, 128, true},
                                                {128, 192, false},
                                                {128, 128, false},
                                                {128, 64, false},
                                                {64, 64, true}}};
  const auto cycles = [&](const WgmmaTile& tile) {
    const int64_t tiles = matrices * divide_up(rows, tile.rows) * divide_up(columns, tile.columns);
    const int64_t waves = divide_up(tiles, kTypicalMultiprocessors);
    const int area = tile.rows * tile.columns;
    const int64_t products =
        divide_up(depth, 64) * std::max(area / 32, (tile.rows + tile.columns) * 12 / 5);
    const int64_t epilogue = area / 8;
    return tile.ping_pong ? waves * products + 2 * epilogue : waves * (products + epilogue);
  };
  if (int forced = knob(fmt::format("TILE_{}_{}", columns, depth).c_str(), -1); forced >= 0)
    return kTiles[forced];
  return *std::min_element(kTiles.begin(), kTiles.end(),
                           [&](const auto& a, const auto& b) { return cycles(a) < cycles(b); });
}

// The registers that one call of an epilogue fetches ahead.
int fetched_registers(const Function& epilogue) {
  int registers = 0;
  for (const Instruction& instruction : epilogue.body) {
    if (instruction.code != Opcode::load) continue;
    registers +=
        instruction.whole_vector ? std::max(epilogue.width * size_of(instruction.dtype) / 4, 1) : 1;
  }
  return std::max(registers, 1);
}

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
    const int kWarps = knob("FEW_WARPS", 8);
    constexpr int kMostPackets = 24;  // of weights, in a thread's registers
    const int most_rows = range_of(rows_).max == 1 ? 1 : kFewRows;
    const int64_t row_bytes = draft_.typical(depth_) * size_of(dtype_);
    const int packets = static_cast<int>(
        std::min<int64_t>(divide_up(row_bytes, int64_t{kWarps} * 64), kMostPackets));
    // As many blocks as the card runs in one wave, where the registers allow it.
    const int64_t all_groups = divide_up(draft_.typical(columns_), 8);
    const int most_groups =
        std::min({kMostPackets / packets, 4 * kFewRows / most_rows, knob("FEW_GROUPS", 4)});
    const int groups = static_cast<int>(
        std::min<int64_t>(divide_up(all_groups, kTypicalMultiprocessors), most_groups));
    const int team =
        most_rows == 1 && (group_.prologue < 0 || knob("BLOCK_NORM", 1)) ? 32 * kWarps : 32;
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
    builder_.launch.blocks = divide_up(all_groups, groups);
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
    const WgmmaTile tile = choose_tile(draft_.typical(matrices_), draft_.typical(rows_),
                                       draft_.typical(columns_), draft_.typical(depth_));
    const Strided left = add_start_function(builder_, left_, "left");
    const Strided right = add_start_function(builder_, right_, "right");
    int width = dividing_width(columns_, 2);
    if (right.start == 0 && provably_multiple(columns_, 16)) {
      width =
          dividing_width(floor_div(columns_, 4), packet_lanes(epilogue_, variable::kColumn, true));
    }
    widen_epilogue(width);
    builder_.pass_tensor_map(matrix_map(builder_, left_, left, tile.rows),
                             matrices_ * rows_ * depth_, "left_map");
    builder_.pass_tensor_map(width > 2 ? dealing_map(right, width, tile.columns)
                                       : matrix_map(builder_, right_, right, tile.columns),
                             matrices_ * columns_ * depth_, "right_map");

    const int stage_bytes = (tile.rows + tile.columns) * 128;
    const int stages = std::min(8, (draft_.target.max_shared_bytes() - 1024) / stage_bytes);
    const int spare_registers =
        knob("SPARE", 216) - tile.rows * tile.columns / (tile.ping_pong ? 128 : 256);
    builder_.set("Operand", dtype_);
    builder_.set("kTileRows", tile.rows);
    builder_.set("kTileColumns", tile.columns);
    builder_.set("kPingPong", tile.ping_pong);
    builder_.set("kStages", stages);
    builder_.set("kFetchAhead", std::max(spare_registers / fetched_registers(epilogue_), 1));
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
