// Describes and schedules the attention templates that work in tiles.
#include <algorithm>

#include "passes/lower/attention_scheduler.h"
#include "passes/lower/vectorise.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

// Each method sets one template's constants, and gives the width of its epilogue.
class TiledScheduler : public AttentionScheduler {
 public:
  using AttentionScheduler::AttentionScheduler;

  // One for each tile of queries, as attention/layout.cuh counts them.
  Size blocks_of(int tile_queries) const {
    return floor_div(matrices_, sequences_) *
           floor_div(queries_ + sequences_ * (tile_queries - 1), tile_queries);
  }

  int plain() {
    // The largest tiles that fit in 64 KB.
    const int64_t widest = std::max(depth_, columns_);
    const int tile_queries = widest > 128 ? 16 : widest > 64 ? 32 : 64;
    const int tile_keys = widest > 128 ? 32 : 64;
    builder_.set("kTileQueries", tile_queries);
    builder_.set("kTileKeys", tile_keys);
    const int pitch = set_plain_loads();
    builder_.kernel.threads = 256;
    builder_.kernel.blocks_per_multiprocessor = 2;
    builder_.kernel.shared_bytes =
        4 * ((tile_queries + tile_keys) * pitch + tile_queries * (tile_keys + 4));
    builder_.kernel.schedule = fmt::format("plain {}x{}", tile_queries, tile_keys);
    builder_.launch.blocks = blocks_of(tile_queries);
    return dividing_width(columns_, 4);
  }

  int64_t count_blocks(int tile_queries) const { return draft_.typical(blocks_of(tile_queries)); }

  // Whether blocks of 128 queries would be too few to keep every multiprocessor busy.
  bool is_scarce() const { return count_blocks(128) < 2 * draft_.tiles.multiprocessors; }

  // Sets the constants of query_band.cuh. Returns the width of the epilogue.
  int set_tiles(const Tile& tile) {
    builder_.set("kTileQueries", tile.rows);
    builder_.set("kTileKeys", tile.columns);
    builder_.set("kHasWindow", node_.band.low.has_value());
    set_heads_together(keys_);
    builder_.kernel.schedule =
        fmt::format("{} {}x{}{}, {} stages{}", name_of(builder_.kernel.tier), tile.rows,
                    tile.columns, tile.ping_pong ? " ping-pong" : "", tile.stages,
                    parts_ == 1   ? ""
                    : parts_ == 2 ? ", split in two"
                                  : ", split in three");
    pass_bias();
    builder_.launch.blocks = blocks_of(tile.rows);
    return 4;
  }

  // `parts` are those of an f32 value.
  template <int parts>
  int mma() {
    parts_ = is_half(dtype_) ? 1 : parts;
    const auto bytes = [&](const Tile& tile) {
      return parts_ * (padded_tile_bytes(DType::f16, tile.rows + 2 * tile.columns, depth_) +
                       padded_tile_bytes(DType::f16, 2 * tile.columns, columns_)) +
             bias_bytes(tile);
    };
    std::vector<Tile> tiles = {{128, 64}, {128, 32}, {64, 64}, {64, 32}, {64, 16}, {32, 16}};
    const bool is_narrow = std::max(depth_, columns_) <= 64 && parts_ < 3;
    if (!is_narrow) tiles.erase(tiles.begin(), tiles.begin() + 2);
    for (Tile& each : tiles) each.stages = 2;
    // The largest tile that fits twice in the largest multiprocessor, and once in any.
    const int most_bytes = std::min(draft_.target.max_shared_bytes(), 113 * 1024);
    const Tile usual =
        *std::find_if(tiles.begin() + (is_narrow && is_scarce() ? 2 : 0), tiles.end() - 1,
                      [&](const Tile& each) { return bytes(each) <= most_bytes; });
    const Tile tile = choose_tile(usual, tiles, bytes);
    // Two bands of 16 queries a warp halve its reads of shared memory, if registers allow.
    const int bands = tile.rows == 128 && !score_loads_ ? 2 : 1;
    builder_.kernel.threads = tile.rows / 16 / bands * 32;
    builder_.kernel.blocks_per_multiprocessor = score_loads_ ? 1 : 2;
    builder_.set("kParts", parts_);
    builder_.set("KeyPart", is_half(dtype_) ? dtype_ : parts == 2 ? DType::f16 : DType::bf16);
    builder_.set("ValuePart", is_half(dtype_) ? dtype_ : DType::bf16);
    return set_tiles(tile);
  }

  // Whether a block can find its queries and keys without waiting for the kernel ahead. It may read
  // inputs: a call's first launch waits for all before it, and only its last writes the lengths.
  bool has_settled_places() const {
    const Kernel& kernel = builder_.kernel;
    return std::ranges::all_of(kernel.functions, [&](const Function& function) {
      return function.name.ends_with("score") ||
             std::ranges::none_of(function.body, [&](const Instruction& each) {
               return each.parameter >= 0 &&
                      kernel.parameters[each.parameter].kind != Parameter::Kind::input;
             });
    });
  }

  // `parts` are the 64-column pieces of a key and a value together.
  Tile usual_wgmma_tile(int parts) const {
    const int64_t keys = draft_.typical(keys_);
    // Small tiles waste less at the two edges of a narrow window.
    const bool is_narrow = node_.band.low && node_.band.high &&
                           draft_.typical(*node_.band.high - *node_.band.low) < 512;
    const bool has_bias = bias_bytes({16, 0}) > 16;
    // They also waste less past the last of a few hundred keys, such as an image's 257.
    const bool is_ragged =
        !reads_cache() && sequences_ == 1 && 7 * divide_up(keys, 64) <= 12 * divide_up(keys, 128);
    if (is_narrow || keys <= 128 || (is_ragged && !is_scarce())) return {64, 64, false, 2};
    // The widest heads leave room for one block, whose two warpgroups then hide each other's
    // softmax.
    if (parts > 4) return {is_scarce() || has_bias ? 64 : 128, 64, false, 2};
    if (has_bias) return {is_scarce() || parts > 2 ? 64 : 128, 64, false, 2};
    // With wide heads, only the shorter tile of keys leaves room for two blocks.
    const int tile_keys = parts > 2 ? 64 : 128;
    if (!is_scarce()) return {128, tile_keys, false, parts > 2 || widens() ? 2 : 3};
    // Warpgroups that widen a tile together wait for each other, so only other blocks hide them.
    if (parts > 2 && !widens() && count_blocks(128) >= draft_.tiles.multiprocessors)
      return {128, keys > 512 ? 128 : 64, false, 2};
    // A few blocks are best so large that no two share a multiprocessor. Those that start early
    // would crowd onto the ones that the kernel ahead leaves idle.
    return {64, count_blocks(64) < 2 * draft_.tiles.multiprocessors ? tile_keys : 64, true, 2};
  }

  int wgmma() {
    const int key_parts = divide_up(depth_, 64);
    const int value_parts = divide_up(columns_, 64);
    const int parts = key_parts + value_parts;
    const int code_parts = divide_up(key_parts, 2) + divide_up(value_parts, 2);
    std::vector<Tile> tiles = {{64, 128, true, 2}, {64, 64, true, 2}};
    for (const int stages : {2, 3}) {
      for (const int keys : {128, 64}) {
        for (const int queries : {128, 64}) tiles.push_back({queries, keys, false, stages});
      }
    }
    const auto ways_of = [](const Tile& each) { return each.ping_pong ? 2 : 1; };
    const Tile tile = choose_tile(usual_wgmma_tile(parts), tiles, [&](const Tile& each) {
      const int staged = widens() ? each.stages * code_parts + parts : each.stages * parts;
      return ways_of(each) *
             ((each.rows * key_parts + each.columns * staged) * 128 + 1024 + bias_bytes(each));
    });
    for (size_t i = 0; i < operands_.size(); ++i) {
      builder_.pass_tensor_map(
          matrix_map(builder_, operands_[i], name_of_operand(i), i == 0 ? tile.rows : tile.columns),
          0, std::string(name_of_operand(i)) + "_map");
    }
    builder_.set("kStages", tile.stages);
    builder_.set("kWays", ways_of(tile));
    builder_.set("kPlacesAreSettled", has_settled_places());
    Kernel& kernel = builder_.kernel;
    kernel.threads = 2 * tile.rows * ways_of(tile);
    // A thread holds its scores, its sums and about 32 other values.
    const int registers = std::max(tile.columns / 2 + 32 * value_parts + 32, 128);
    const int resident = std::min(kAllSharedBytes / (kernel.shared_bytes + 1024),
                                  kAllRegisters / (registers * kernel.threads));
    kernel.blocks_per_multiprocessor = score_loads_ ? 1 : std::max(resident, 1);
    return set_tiles(tile);
  }

 private:
  int parts_ = 1;  // of 16 bits, in each value
};

template <int (TiledScheduler::*configure)()>
ScheduledKernel schedule_attention(KernelBuilder& builder, const Group& group) {
  TiledScheduler scheduler(builder, group, builder.kernel.tier != Tier::plain);
  return scheduler.finish((scheduler.*configure)());
}

constexpr Template plain_attention(Template::Form form) {
  return {.kind = "attention",
          .file = "attention_plain.cuh",
          .function = "attention_plain",
          .form = form,
          .schedule = schedule_attention<&TiledScheduler::plain>,
          .applies = [](const Problem&) { return true; },
          .operand_alignment = 1,
          .serial_size = "keys",
          .per_round_trip = 8};
}

}  // namespace

std::span<const Template> attention_launches() {
  static const Template kAll[] = {
      kFewQueries,
      {.kind = "attention",
       .file = "attention_wgmma.cuh",
       .function = "attention_wgmma",
       .tier = Tier::wgmma,
       .schedule = schedule_attention<&TiledScheduler::wgmma>,
       .applies = [](const Problem& it) { return has_whole_packets(it) && is_half(it.dtype); },
       .operand_alignment = 16,
       .takes_tensor_maps = true},
      {.kind = "attention",
       .file = "attention_mma.cuh",
       .function = "attention_mma",
       .tier = Tier::mma,
       .schedule = schedule_attention<&TiledScheduler::mma<2>>,
       .applies =
           [](const Problem& it) {
             return has_whole_packets(it) &&
                    (is_half(it.dtype) || (!it.is_in_model && !it.keeps_log_sums));
           },
       .operand_alignment = 16},
      // Six products are faster than plain threads only where tensor cores lead as Hopper's do.
      {.kind = "attention",
       .file = "attention_mma.cuh",
       .function = "attention_mma",
       .tier = Tier::mma,
       .schedule = schedule_attention<&TiledScheduler::mma<3>>,
       .applies =
           [](const Problem& it) { return has_whole_packets(it) && it.target.tier == Tier::wgmma; },
       .operand_alignment = 16},
      plain_attention(Template::Form::launch)};
  return kAll;
}

std::span<const Template> attention_stages() {
  static const Template kAll[] = {kFewQueriesStage, plain_attention(Template::Form::tasks)};
  return kAll;
}

}  // namespace tinyfuse
