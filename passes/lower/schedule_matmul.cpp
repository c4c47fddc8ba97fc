// Describes the matmul templates, and schedules those that work in tiles.
#include <algorithm>
#include <array>
#include <numeric>

#include "passes/fusion/f32_parts.h"
#include "passes/fusion/reduce_in_tiles.h"
#include "passes/lower/function_builder.h"
#include "passes/lower/matmul_scheduler.h"
#include "passes/lower/matmul_tiles.h"
#include "passes/lower/vectorise.h"
#include "support/error.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

using Form = Function::Form;

// Each of plain, mma and wgmma sets a template's constants, and gives the width of its epilogue.
class TileScheduler : public MatmulScheduler {
 public:
  using MatmulScheduler::MatmulScheduler;

  // Whether to permute ("deal") the weight's columns, which pays only by making stores wide.
  bool deals() const {
    const auto stores_columns = [](const Instruction& each) {
      return each.code == Opcode::store && depends_on(each.index, variable::kColumn);
    };
    if (!reduces()) return true;
    return provably_multiple(columns_, 2) && std::ranges::any_of(cases_, [&](const Function& each) {
             return std::ranges::any_of(each.body, stores_columns);
           });
  }

  // The columns that make each epilogue store a whole 16-byte packet. At most 8 can be permuted.
  int packet_width() const {
    int width = 8;
    for (const Function& each : cases_)
      width = std::min(width, packet_lanes(each, variable::kColumn, true) * sides());
    return width;
  }

  // What the epilogue reads for a run of `width` columns.
  EpilogueLoads loads_of(int width) const {
    Function widened = epilogue_;
    vectorise(widened, variable::kColumn, floor_div(columns_, sides()), width / sides());
    chain_loads(widened);
    return count_loads(widened, builder_.kernel, width);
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
    const DType accumulator = is_float(dtype_) ? DType::f32 : dtype_;
    builder_.set("Accumulator", accumulator);
    add_plain_operand(left_, "left", "Left", variable::kRow);
    if (encoding()) {
      builder_.set("Operand", dtype_);
      pass_rows(builder_, right_, "right");
    } else {
      add_plain_operand(right_, "right", "Right", variable::kColumn);
    }
    builder_.kernel.threads = 256;
    builder_.kernel.shared_bytes = 2 * 16 * 68 * size_of(accumulator);
    builder_.kernel.schedule = "plain 64x64";
    if (dtype_ == DType::f32 && draft_.target.tier >= Tier::mma && !builder_.is_stage()) {
      builder_.launch.notes.emplace_back(
          phrase("Tensor cores take f32 only in a large matmul on Hopper. [[dtype=f16]] would "
                 "reach them."));
    }
    builder_.launch.blocks = matrices_ * ceil_div(rows_, 64) * ceil_div(columns_, 64);
    return reduces() ? 4 : dividing_width(columns_, 4);
  }

  const Strided& place_of(const Operand& operand) const {
    return draft_.choices.places.at(operand);
  }

  // The width of a tile's epilogue, at most `most`. Unless the template `can_deal`, it gets a
  // packet by exchanging sums, which pays only for a whole one of 16-bit values.
  int tile_width(bool can_deal, int most = 8) const {
    const int width = deals() ? dividing_width(columns_, std::min(packet_width(), most)) : 2;
    return can_deal || (width == 8 && !reduces()) ? width : std::min(width, 2);
  }

  bool straddles(const Operand& operand) const {
    return is_half(dtype_) && !encoding() && draft_.typical(place_of(operand).row_stride) % 64 != 0;
  }

  // The matmul at its typical sizes, with an epilogue that takes `width` columns at once.
  MatmulWork work_of(int width) const {
    int64_t stack_unit = 0;
    for (const NodeId matrix : place_of(right_).stack)
      stack_unit = std::gcd(stack_unit, range_of(graph_[matrix].shape()[0]).max);
    return {draft_.target,
            draft_.tiles.multiprocessors,
            draft_.typical(matrices_),
            draft_.typical(rows_),
            draft_.typical(columns_),
            draft_.typical(in_halves(depth_, dtype_)),
            deals() ? loads_of(width) : EpilogueLoads{width},
            reduces() ? static_cast<int>(range_of(epilogue_.columns).max) : 1,
            static_cast<int>(group_.kept.size()),
            place_of(left_).is_transposed,
            place_of(right_).is_transposed,
            std::max(static_cast<int>(place_of(left_).parts.size()), 1),
            encoding(),
            stack_unit,
            straddles(left_) || straddles(right_)};
  }

  Tile choose_tile(int width) {
    const MatmulWork work = work_of(width);
    return draft_.tiles.choose(graph_[matmul_].name, work.sizes(), rank_tiles(work));
  }

  // Sets the constants of tile_epilogue.cuh. Returns the number of tiles, or of pairs of them.
  Size set_tiles(const Tile& tile, int width, bool can_deal) {
    const MatmulWork work = work_of(width);
    builder_.set("Operand", graph_[place_of(left_).source].type.dtype);
    if (work.transposed_left) builder_.set("kTransposedLeft", true);
    if (work.transposed_right) builder_.set("kTransposedRight", true);
    if (width > 2 && !can_deal) builder_.set("kExchangesPairs", true);
    builder_.set("kTileRows", tile.rows);
    builder_.set("kTileColumns", tile.columns);
    builder_.set("kStages", tile.stages * work.planes);
    builder_.set("kFetchAhead", fetch_ahead(work, tile));
    builder_.set_size("matrices", matrices_);
    builder_.kernel.shared_bytes = shared_bytes(work, tile);
    builder_.kernel.schedule =
        fmt::format("{} {}x{}{}{}, {} stages", name_of(is_wgmma(work) ? Tier::wgmma : Tier::mma),
                    tile.rows, tile.columns, tile.ping_pong ? " ping-pong" : "",
                    tile.pairs ? " in pairs" : "", tile.stages);
    if (work.planes > 1) builder_.kernel.schedule += ", f32 in three parts";
    if (dtype_ == DType::f8) builder_.kernel.schedule += ", in FP8";
    if (tile.splits > 1) builder_.kernel.schedule += fmt::format(", split {} ways", tile.splits);
    return matrices_ * ceil_div(rows_, tile.rows * tile.blocks()) *
           ceil_div(columns_, tile.columns);
  }

  // Each two bytes of an encoded weight's codes count as one value.
  TensorMapArgument map_of_codes(const Tile& tile) {
    const NodeId weight = place_of(right_).source;
    const Shape stored = stored_type(graph_[weight]).shape;
    const Size pairs = floor_div(graph_[weight].shape()[1], 16 / encoding().value().bits());
    return {draft_.buffer_of(weight),
            {pairs, stored[0], 1},
            {stored[1], element_count(stored)},
            {64, tile.columns, 1}};
  }

  int mma() {
    const bool can_deal = !place_of(right_).is_transposed;
    const int width = tile_width(can_deal);
    const Tile tile = choose_tile(width);
    if (builder_.kernel.tier == Tier::wgmma) {
      pass_maps(left_, matrix_map(builder_, left_, "left", tile.rows), "left");
      pass_rows(builder_, right_, "right");
      builder_.pass_tensor_map(map_of_codes(tile), 0, "right_map");
    } else {
      pass_rows(builder_, left_, "left");
      pass_rows(builder_, right_, "right");
    }
    const MmaWarps warps = mma_warps(work_of(width), tile);
    builder_.set("kTileDepth", stage_depth(work_of(width), tile));
    builder_.set("kWarpRows", tile.rows / warps.down);
    builder_.set("kWarpColumns", tile.columns / warps.across);
    builder_.kernel.threads = 32 * warps.down * warps.across * warps.deep;
    builder_.kernel.blocks_per_multiprocessor = 2;
    builder_.launch.blocks = set_tiles(tile, width, can_deal);
    return width;
  }

  // Sees the right operand's rows in runs of `width`. A box is one pair of every run in a tile, so
  // loading each pair in turn permutes the rows as tile_epilogue.cuh describes.
  TensorMapArgument dealing_map(const Strided& right, int width, const Tile& tile) {
    const Size row_bytes = in_halves(right.row_stride, dtype_) * 2;
    return {draft_.buffer_of(right.source),
            {in_halves(depth_, dtype_), width, floor_div(columns_, width)},
            {row_bytes, row_bytes * width},
            {64, 2, tile.columns / width}};
  }

  // A map for each matrix, and the sizes that say which of them a column lies in.
  void pass_stack(const std::vector<NodeId>& stack, TensorMapArgument map) {
    const Size column = Size::index(variable::kColumn, columns_);
    const int64_t run = range_of(columns_).max / range_of(map.extents[2]).max;
    Size passed;
    Size start;
    int64_t end = 0;
    for (size_t i = 0; i < stack.size(); ++i) {
      const Shape& shape = graph_[stack[i]].shape();
      map.buffer = draft_.buffer_of(stack[i]);
      map.extents[2] = floor_div(shape[0], run);
      builder_.pass_tensor_map(map, element_count(shape), fmt::format("right_map_{}", i));
      end += range_of(shape[0]).max;
      passed = passed + min(floor_div(column, end), 1);
      start = start + min(floor_div(column, end), 1) * shape[0];
    }
    builder_.set_size("map_of", passed, {variable::kColumn});
    builder_.set_size("first_in_map", start, {variable::kColumn});
  }

  // One map, or one like it for each part.
  void pass_maps(const Operand& operand, TensorMapArgument map, const std::string& name) {
    if (!place_of(operand).stack.empty()) return pass_stack(place_of(operand).stack, map);
    constexpr std::array<const char*, 3> kParts = {"_high", "_middle", "_low"};
    const std::vector<NodeId>& parts = place_of(operand).parts;
    const Size elements = matrices_ * operand.rows(graph_) * depth_;
    if (parts.empty()) builder_.pass_tensor_map(map, elements, name + "_map");
    for (size_t i = 0; i < parts.size(); ++i) {
      map.buffer = draft_.buffer_of(parts[i]);
      builder_.pass_tensor_map(map, elements, name + kParts[i]);
    }
  }

  int wgmma() {
    const Strided& right = place_of(right_);
    const bool can_deal = encoding() || (right.start == 0 && !right.is_transposed);
    const Tile tile = choose_tile(tile_width(can_deal));
    const int width = tile_width(can_deal, dividing_width(tile.columns / 4, 8));
    pass_maps(left_,
              matrix_map(builder_, left_, "left", place_of(left_).is_transposed ? 64 : tile.rows),
              "left");
    const int right_rows = (right.is_transposed ? 64 : tile.columns) / tile.blocks();
    if (encoding()) {
      pass_rows(builder_, right_, "right");
      builder_.set("kStepsOfCodes", steps_of_codes(work_of(width), tile));
    } else {
      pass_maps(right_,
                width > 2 && can_deal ? dealing_map(right, width, tile)
                                      : matrix_map(builder_, right_, "right", right_rows),
                "right");
    }

    const Op source = graph_[right.source].op;
    builder_.set("kRightIsWeight", source == Op::weight || source == Op::input);
    builder_.set("kPingPong", tile.ping_pong);
    builder_.set("kPairs", tile.pairs);
    builder_.kernel.in_pairs = tile.pairs;
    builder_.kernel.threads = is_thin(tile) ? 192 : 384;
    builder_.kernel.blocks_per_multiprocessor = is_thin(tile) ? 3 : 1;
    const Size resident = floor_div(Size::symbol(kMultiprocessors, 1), tile.blocks());
    builder_.launch.blocks =
        tile.blocks() * min(set_tiles(tile, width, can_deal), max(resident, 1));
    return width;
  }
};

template <int (TileScheduler::*configure)()>
ScheduledKernel schedule_matmul(KernelBuilder& builder, const Group& group) {
  TileScheduler scheduler(builder, group);
  return scheduler.finish((scheduler.*configure)());
}

template <bool is_stage>
bool suits_few_rows(const Problem& matmul) {
  return has_few_rows(matmul, is_stage);
}

bool has_packets(const Problem& matmul) {
  return matmul.are_transposed || matmul.has_packets_of(8);
}

bool suits_tensor_cores(const Problem& matmul) {
  return is_narrow(matmul.dtype) && has_packets(matmul);
}

constexpr Template plain_matmul(Template::Form form, int depth_per_round_trip) {
  return {.kind = "matmul",
          .file = "matmul_plain.cuh",
          .function = "matmul_plain",
          .form = form,
          .schedule = schedule_matmul<&TileScheduler::plain>,
          .applies = [](const Problem&) { return true; },
          .serial_size = "depth",
          .per_round_trip = depth_per_round_trip};
}

}  // namespace

std::span<const Template> matmul_launches() {
  static constexpr Template kAll[] = {
      {.kind = "matmul",
       .file = "matmul_few_rows.cuh",
       .function = "matmul_few_rows",
       .schedule = schedule_few_rows,
       .applies = suits_few_rows<false>,
       .takes_prologue = true},
      {.kind = "matmul",
       .file = "matmul_thin_encoded.cuh",
       .function = "matmul_thin_encoded",
       .tier = Tier::wgmma,
       .schedule = schedule_matmul<&TileScheduler::mma>,
       .applies =
           [](const Problem& it) {
             return it.encoding && suits_tensor_cores(it) &&
                    evaluate(it.rows, it.typical) <= kThinRows;
           },
       .operand_alignment = 16,
       .takes_tensor_maps = true,
       .shifts_columns = true},
      {.kind = "matmul",
       .file = "matmul_encoded.cuh",
       .function = "matmul_encoded",
       .tier = Tier::wgmma,
       .schedule = schedule_matmul<&TileScheduler::wgmma>,
       .applies = [](const Problem& it) { return it.encoding && suits_tensor_cores(it); },
       .operand_alignment = 16,
       .takes_tensor_maps = true,
       .shifts_columns = true},
      {.kind = "matmul",
       .file = "matmul_wgmma.cuh",
       .function = "matmul_wgmma",
       .tier = Tier::wgmma,
       .schedule = schedule_matmul<&TileScheduler::wgmma>,
       .applies = suits_tensor_cores,
       .operand_alignment = 16,
       .takes_tensor_maps = true,
       .shifts_columns = true,
       .takes_stacks = true},
      {.kind = "matmul",
       .file = "matmul_f32.cuh",
       .function = "matmul_f32",
       .tier = Tier::wgmma,
       .schedule = schedule_matmul<&TileScheduler::wgmma>,
       .applies = [](const Problem& it) { return gains_by_parts(it) && has_packets(it); },
       .operand_alignment = 16,
       .takes_tensor_maps = true,
       .shifts_columns = true,
       .takes_f32_parts = true},
      {.kind = "matmul",
       .file = "matmul_mma.cuh",
       .function = "matmul_mma",
       .tier = Tier::mma,
       .schedule = schedule_matmul<&TileScheduler::mma>,
       .applies = suits_tensor_cores,
       .operand_alignment = 16},
      plain_matmul(Template::Form::launch, 16)};
  return kAll;
}

std::span<const Template> matmul_stages() {
  static constexpr Template kAll[] = {{.kind = "matmul",
                                       .file = "stage_matmul.cuh",
                                       .function = "few_rows_stage",
                                       .form = Template::Form::stage,
                                       .schedule = schedule_few_rows,
                                       .applies = suits_few_rows<true>,
                                       .takes_prologue = true,
                                       .streams_weights = true},
                                      plain_matmul(Template::Form::tasks, 8)};
  return kAll;
}

}  // namespace tinyfuse
