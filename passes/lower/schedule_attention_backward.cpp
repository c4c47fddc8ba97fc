// Describes and schedules the templates of attention's backward pass.
#include <algorithm>
#include <numeric>

#include "passes/lower/attention_scheduler.h"
#include "passes/lower/function_builder.h"
#include "passes/lower/vectorise.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

// Each public method sets one template's constants, and gives the width of its epilogue. As in
// attention/backward.cuh, a block owns rows, which are queries or keys, and walks the others.
class BackwardScheduler : public AttentionScheduler {
 public:
  BackwardScheduler(KernelBuilder& builder, const Group& group)
      : AttentionScheduler(builder, group, builder.kernel.tier != Tier::plain) {
    builder_.set("kRowsAreKeys", rows_are_keys_);
    builder_.set("kThroughScores", node_.gradient != Gradient::values);
    builder_.set("kForValues",
                 node_.gradient == Gradient::values || node_.gradient == Gradient::keys_and_values);
    if (rows_are_keys_) {
      const Size key = Size::index(variable::kKey, keys_);
      const auto& [low, high] = node_.band;
      builder_.set_size("queries_begin", high ? key - *high : 0, {variable::kKey});
      builder_.set_size("queries_end", low ? key - *low + 1 : queries_, {variable::kKey});
    }
    add_by_query("log_sum_of", node_.inputs[backward::kLogSums]);
    if (node_.gradient != Gradient::values) {
      add_by_query("delta_of", node_.inputs[backward::kDeltas]);
      add_slope();
      return;
    }
    // The template takes four operands, and then reads nothing of the last.
    operands_.push_back(operands_[2]);
    pass_rows(builder_, operands_[3], name_of_operand(3));
  }

  int plain() {
    // The largest tiles that fit in 64 KB.
    const int pitch = set_plain_loads();
    const Tile tile{widest_ > 128 ? 16 : widest_ > 64 ? 32 : 64, widest_ > 128 ? 16 : 32};
    builder_.kernel.threads = 256;
    builder_.kernel.shared_bytes =
        4 * ((2 * tile.rows + tile.columns) * pitch + tile.rows * (tile.columns + 4));
    set_tiles(tile);
    return dividing_width(std::gcd(depth_, columns_), 4);
  }

  int mma() {
    const int parts = is_half(dtype_) ? 1 : 3;
    const auto bytes = [&](const Tile& tile) {
      const int rows = tile.rows + 2 * tile.columns;
      return parts * (padded_tile_bytes(DType::f16, rows, depth_) +
                      padded_tile_bytes(DType::f16, rows, columns_)) +
             statistics_bytes(tile);
    };
    std::vector<Tile> tiles = {{64, 64}, {64, 32}, {64, 16}, {32, 16}};
    if (widest_ > 64 || parts > 1) tiles.erase(tiles.begin());
    for (Tile& each : tiles) each.stages = 2;
    const Tile usual = *std::find_if(tiles.begin(), tiles.end() - 1, [&](const Tile& each) {
      return bytes(each) <= draft_.target.max_shared_bytes();
    });
    builder_.set("kParts", parts);
    builder_.set("Part", is_half(dtype_) ? dtype_ : DType::bf16);
    return set_warp_tiles(choose_tile(usual, tiles, bytes));
  }

  int wgmma() {
    const int parts = divide_up(depth_, 64) + divide_up(columns_, 64);
    // A thread holds its sums, two products and what it packs of them, and about 24 other values.
    const auto registers = [&](const Tile& tile) {
      const int sums = node_.gradient == Gradient::keys_and_values
                           ? parts
                           : divide_up(draft_.typical(node_.shape().back()), 64);
      return 32 * sums + tile.columns * 9 / 8 + 24;
    };
    const auto bytes = [&](const Tile& tile) {
      return (tile.rows + tile.stages * tile.columns) * parts * 128 + 1024 + statistics_bytes(tile);
    };
    std::vector<Tile> tiles;
    for (const auto& [rows, others] :
         {std::pair(128, 64), {192, 64}, {128, 128}, {64, 64}, {64, 128}}) {
      for (const int stages : {3, 2}) {
        const Tile tile{rows, others, false, stages};
        if (registers(tile) <= std::min(kAllRegisters / (2 * rows), 255) &&
            bytes(tile) <= draft_.target.max_shared_bytes())
          tiles.push_back(tile);
      }
    }
    // Blocks hide each other's pointwise work better than the warpgroups of one do. So narrow heads
    // take the tile of which most warpgroups fit, and wide ones the largest.
    const Tile best = parts > 2 ? Tile{128, 128} : rows_are_keys_ ? Tile{64, 64} : Tile{128, 64};
    const auto usual = std::ranges::find_if(tiles, [&](const Tile& each) {
      return each.rows == best.rows && each.columns == best.columns;
    });
    const Tile tile = choose_tile(usual == tiles.end() ? tiles.at(0) : *usual, tiles, bytes);
    for (size_t i = 0; i < operands_.size(); ++i) {
      const bool is_own = (i % 2 == 1) == rows_are_keys_;
      builder_.pass_tensor_map(
          matrix_map(builder_, operands_[i], name_of_operand(i), is_own ? tile.rows : tile.columns),
          0, std::string(name_of_operand(i)) + "_map");
    }
    builder_.set("kStages", tile.stages);
    builder_.kernel.blocks_per_multiprocessor =
        score_loads_ ? 1
                     : std::min(kAllSharedBytes / (bytes(tile) + 1024),
                                kAllRegisters / (registers(tile) * 2 * tile.rows));
    return set_warp_tiles(tile);
  }

 private:
  void add_by_query(const char* name, NodeId id) {
    FunctionBuilder value(builder_, name, Function::Form::scalar,
                          {variable::kMatrix, variable::kQuery}, matrices_ * queries_);
    Index row = pair_index(node_.inputs[backward::kLogits]);
    row.pop_back();
    builder_.kernel.functions.push_back(value.finish_with(value.element(id, row)));
  }

  void add_slope() {
    const NodeId slopes = node_.inputs[backward::kSlopes];
    FunctionBuilder slope(builder_, "slope", Function::Form::scalar,
                          {variable::kMatrix, variable::kQuery, variable::kKey},
                          matrices_ * queries_ * keys_);
    builder_.kernel.functions.push_back(
        slope.finish_with(slope.element(slopes, pair_index(slopes))));
  }

  // Each warp has a log-sum-exp and a delta for each query of a step.
  int statistics_bytes(const Tile& tile) const {
    return rows_are_keys_ ? tile.rows / 16 * tile.columns * 8 : 0;
  }

  void set_tiles(const Tile& tile) {
    builder_.set("kTileRows", tile.rows);
    builder_.set("kTileOthers", tile.columns);
    builder_.kernel.schedule = fmt::format(
        "backward for {}, {} {}x{}{}", name_of(node_.gradient), name_of(builder_.kernel.tier),
        tile.rows, tile.columns, tile.stages > 0 ? fmt::format(", {} stages", tile.stages) : "");
    builder_.launch.blocks = matrices_ * ceil_div(rows_are_keys_ ? keys_ : queries_, tile.rows);
  }

  // A warp has 16 rows.
  int set_warp_tiles(const Tile& tile) {
    set_tiles(tile);
    set_heads_together(rows_are_keys_ ? queries_ : keys_);
    builder_.kernel.threads = 2 * tile.rows;
    return 4;
  }

  const bool rows_are_keys_ = node_.gradient != Gradient::queries;
  const int64_t widest_ = std::max(depth_, columns_);
};

template <int (BackwardScheduler::*configure)()>
ScheduledKernel schedule_backward(KernelBuilder& builder, const Group& group) {
  BackwardScheduler scheduler(builder, group);
  return scheduler.finish((scheduler.*configure)());
}

}  // namespace

std::span<const Template> attention_backward_launches() {
  static const Template kAll[] = {
      {.kind = "attention",
       .file = "backward_wgmma.cuh",
       .function = "attention_backward_wgmma",
       .tier = Tier::wgmma,
       .schedule = schedule_backward<&BackwardScheduler::wgmma>,
       .applies = [](const Problem& it) { return has_whole_packets(it) && is_half(it.dtype); },
       .operand_alignment = 16,
       .takes_tensor_maps = true},
      {.kind = "attention",
       .file = "backward_mma.cuh",
       .function = "attention_backward_mma",
       .tier = Tier::mma,
       .schedule = schedule_backward<&BackwardScheduler::mma>,
       .applies =
           [](const Problem& it) {
             return has_whole_packets(it) && (is_half(it.dtype) || it.target.tier == Tier::wgmma);
           },
       .operand_alignment = 16},
      {.kind = "attention",
       .file = "backward_plain.cuh",
       .function = "attention_backward_plain",
       .schedule = schedule_backward<&BackwardScheduler::plain>,
       .applies = [](const Problem&) { return true; },
       .operand_alignment = 1}};
  return kAll;
}

}  // namespace tinyfuse
