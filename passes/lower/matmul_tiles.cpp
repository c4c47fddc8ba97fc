// Ranks a matmul's tiles and split-K factors by a cost model, which counts whole waves of tiles
// over the card. Its constants are in cycles, fitted to the times of many tiles on an H100.
#include "passes/lower/matmul_tiles.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "passes/graph/queries.h"
#include "passes/lower/schedule.h"
#include "passes/lower/vectorise.h"

namespace tinyfuse {
namespace {

constexpr int kUsableRegisters = 216;  // of a thread's 240 or more
constexpr int kUsualStages = 6;
constexpr int kThinRegisters = 80;  // of 112
constexpr int kThinBytes = 100 << 10;
constexpr int kDecodersRegisters = 16;  // that each thread which multiplies gives to those

constexpr std::array<int, 9> kWgmmaColumns = {32, 64, 96, 128, 144, 160, 192, 224, 256};

bool uses_tma(const MatmulWork& work) { return work.target.tier == Tier::wgmma; }

// Thin tiles are bound by reading the weight. Those of an encoded one use mma on any card.
bool has_thin_tiles(const MatmulWork& work) {
  if (work.rows > kThinRows || work.part > 64) return false;
  // Where the matrices are many or wide, as a head is, wgmma has ping-pong.
  return work.encoding ||
         (is_wgmma(work) && work.matrices <= 8 && work.columns <= 256 * work.multiprocessors);
}

bool is_thin(const MatmulWork& work, const Tile& tile) {
  return has_thin_tiles(work) && is_thin(tile);
}

int threads_of(const MatmulWork& work, const Tile& tile) {
  return is_wgmma(work) && !tile.ping_pong && !is_thin(tile) ? 256 : 128;
}

// Runs of columns that an epilogue takes at once: see codegen/kernels/matmul/tile_epilogue.cuh.
int runs_in_piece(const MatmulWork& work) {
  return std::max(work.part / (4 * work.loads.width), 1);
}

double count_tiles(const MatmulWork& work, const Tile& tile) {
  return static_cast<double>(work.matrices) * tile.blocks() *
         divide_up(work.rows, int64_t{tile.rows} * tile.blocks()) *
         divide_up(work.columns, tile.columns);
}

// The total time of costs that overlap. The closer they are to each other, the less they do.
double overlapped(double a, double b, double c = 0) {
  return std::cbrt(a * a * a + b * b * b + c * c * c);
}

// The bytes of a column in a step of 64 along K, the inner dimension.
int step_bytes(const MatmulWork& work) { return work.encoding ? 8 * work.encoding->bits() : 128; }

// The least that a step takes: for its barriers, or to decode it. The latter is counted from its
// instructions, and not fitted.
double least_step_cycles(const MatmulWork& work, const Tile& tile) {
  return work.encoding ? 100 + 3 * tile.columns : tile.pairs ? 350 : 140;
}

// A step is bound by tensor cores, by L2 or by the above.
double step_cycles(const MatmulWork& work, const Tile& tile, double busy_blocks) {
  const int own_columns = tile.columns / tile.blocks();
  const double bytes =
      (work.straddles ? 1.6 : 1) * work.planes * (tile.rows * 128 + own_columns * step_bytes(work));
  const int products = work.planes * (work.planes + 1) / 2;
  return overlapped(products * tile.rows * tile.columns / 32.0,
                    busy_blocks * bytes / work.costs().l2_bytes, least_step_cycles(work, tile));
}

double epilogue_cycles(const MatmulWork& work, const Tile& tile) {
  const double area = tile.rows * tile.columns;
  const double each = area / threads_of(work, tile);
  const int width = dividing_width(tile.columns / 4, work.loads.width);
  // The first round of loads hides behind the products.
  const double rounds = each / (runs_in_piece(work) * width * fetch_ahead(work, tile));
  const double waits = work.loads.reads_activations ? std::max(rounds - 1, 0.0) : 0;
  return 5 * each + 0.44 * area / width + waits * work.costs().memory_latency;
}

// A thin tile's steps are bound by what one multiprocessor can load, and the weights of its first
// ones are there before it starts.
double thin_cycles(const MatmulWork& work, const Tile& tile) {
  constexpr double kBytesInACycle = 36;
  const double waves =
      std::ceil(count_tiles(work, tile) / static_cast<double>(work.multiprocessors));
  const double steps = waves * divide_up(work.depth, 64);
  const int stages = kThinBytes / 128 / (tile.rows + tile.columns);
  const double early = std::min<double>(steps, stages);
  const double loads =
      (steps * tile.rows * 128 + (steps - early) * tile.columns * step_bytes(work)) /
      kBytesInACycle;
  const double products = steps * std::max(2 * tile.columns, 100);
  return work.costs().launch_cycles + overlapped(loads, products) + waves * 12 * tile.columns;
}

double cycles(const MatmulWork& work, const Tile& tile) {
  if (is_thin(work, tile)) return thin_cycles(work, tile);
  constexpr int kStartingPairs = 1450;
  const double tiles = std::max(count_tiles(work, tile), 1.0);
  const double waves = std::ceil(tiles / static_cast<double>(work.multiprocessors));
  const double products = divide_up(work.depth, 64) * step_cycles(work, tile, tiles / waves);
  const double whole = products + epilogue_cycles(work, tile);
  // Ping-pong hides all but the last epilogue behind the next tile, unless its stores are so narrow
  // that they hold up the loads.
  const bool hides = tile.ping_pong && work.loads.width > 1;
  const double busy = whole + (waves - 1) * (hides ? std::max(products, whole / 2) : whole);
  // Reading the weight from memory bounds the time of any tile, and of each step.
  constexpr double kStepFromMemory = 280;
  const double bytes = step_bytes(work) / 64.0 * static_cast<double>(work.matrices) *
                       static_cast<double>(work.columns) * static_cast<double>(work.depth);
  const double reading =
      std::max(bytes / work.costs().memory_bytes, kStepFromMemory * divide_up(work.depth, 64));
  return work.costs().launch_cycles + (tile.pairs ? kStartingPairs : 0) + overlapped(busy, reading);
}

// Sorts by predicted time. Ties keep their order.
template <class Way>
std::vector<Way> fastest_first(const std::multimap<double, Way>& by_time) {
  std::vector<Way> ways;
  ways.reserve(by_time.size());
  for (const auto& [time, way] : by_time) ways.push_back(way);
  return ways;
}

std::vector<Tile> rank_thin_tiles(const MatmulWork& work) {
  std::multimap<double, Tile> tiles;
  if (!has_thin_tiles(work)) return {};
  const int rows = work.transposed_left || work.rows > 32 ? 64 : work.rows > 16 ? 32 : 16;
  for (const int columns : {32, 64, 96, 128}) {
    if ((work.encoding ? columns != 96 : rows + columns >= 64) && columns % work.part == 0)
      tiles.emplace(cycles(work, {rows, columns}), Tile{rows, columns});
  }
  std::vector<Tile> ranked = fastest_first(tiles);
  // Alone these are no faster, but a whole step of Llama-1B's shape takes a tenth less with them.
  if (work.encoding && work.encoding->bits() == 8 && rows == 32)
    std::stable_partition(ranked.begin(), ranked.end(),
                          [](const Tile& tile) { return tile.columns == 64; });
  return ranked;
}

std::vector<Tile> rank_wgmma_tiles(const MatmulWork& work) {
  std::multimap<double, Tile> tiles;
  for (const bool pairs : {false, true}) {
    if (pairs && (work.encoding || !work.target.may_use(&Card::clusters))) continue;
    for (const Tile& kind : {Tile{128, 0, true}, Tile{128}, Tile{256}, Tile{64, 0, true}}) {
      for (const int columns : kWgmmaColumns) {
        const Tile tile{
            .rows = kind.rows, .columns = columns, .ping_pong = kind.ping_pong, .pairs = pairs};
        // More accumulators pay only where ping-pong hides an epilogue with few registers.
        const int most_sums = tile.ping_pong && !work.encoding ? 192 : 128;
        if (tile.rows * columns <= most_sums * threads_of(work, tile) && columns % work.part == 0)
          tiles.emplace(cycles(work, tile), tile);
      }
    }
  }
  std::vector<Tile> ranked = rank_thin_tiles(work);
  std::ranges::copy(fastest_first(tiles), std::back_inserter(ranked));
  // A transposed operand comes in squares. Parts of f32 need two warpgroups at work at once, and
  // three times the shared memory.
  std::erase_if(ranked, [&](const Tile& tile) {
    return (work.transposed_right && tile.columns % 64 != 0) ||
           work.stack_unit % tile.columns != 0 ||
           (work.planes > 1 && (tile.rows != 128 || tile.ping_pong || tile.columns > 128));
  });
  return ranked;
}

// The large tile loads half as much for each product, but needs enough tiles to fill the card.
std::vector<Tile> rank_mma_tiles(const MatmulWork& work) {
  if (has_thin_tiles(work)) return rank_thin_tiles(work);
  std::vector<Tile> tiles = {{128, 128}, {128, 64}, {64, 128}, {64, 64}};
  if (count_tiles(work, tiles[0]) < static_cast<double>(work.multiprocessors))
    std::ranges::reverse(tiles);
  std::erase_if(tiles, [&](const Tile& tile) {
    return tile.columns / (work.part > 64 ? 1 : 2) % work.part != 0;
  });
  return tiles;
}

}  // namespace

bool is_tiled_by_weight(const Graph& graph, NodeId id, const Target& target,
                        const Bindings& typical) {
  if (graph[id].op != Op::matmul) return false;
  const TensorType& right = graph[graph[id].inputs[1]].type;
  if (right.rank() != 2 || !is_static(right.shape) || !has_tensor_cores(target, right.dtype))
    return false;
  const Index at = identity_index(right.shape);
  const Element weight = behind_views(graph, {graph[id].inputs[1], at});
  return graph[weight.node].op == Op::weight && weight.index == Index{at[1], at[0]} &&
         graph[weight.node].shape() == Shape{right.shape[1], right.shape[0]} &&
         !has_few_rows(problem_of(graph, graph[id], target, typical));
}

MatmulWork work_by_weight(const Graph& graph, NodeId id, const Target& target,
                          const TileChooser& tiles, const Bindings& typical) {
  const Shape& right = graph[graph[id].inputs[1]].shape();
  return {.target = target,
          .multiprocessors = tiles.multiprocessors,
          .matrices = 1,
          .rows = evaluate(operands_of(graph, id)[0].rows(graph), typical),
          .columns = evaluate(right[1], typical),
          .depth = evaluate(right[0], typical),
          .encoding = graph[behind_views(graph, graph[id].inputs[1])].encoding};
}

EpilogueLoads count_loads(const Function& epilogue, const Kernel& kernel, int width) {
  EpilogueLoads loads{width};
  for (const Instruction& load : epilogue.body) {
    if (load.code != Opcode::load) continue;
    // A chained load takes only its address.
    loads.registers += !load.operands.empty() ? 2
                       : load.whole_vector
                           ? divide_up(int64_t{epilogue.width} * size_of(load.dtype), 4)
                           : 1;
    loads.reads_activations =
        loads.reads_activations ||
        (load.whole_vector && kernel.parameters[load.parameter].kind != Parameter::Kind::weight &&
         (depends_on(load.index, variable::kRow) || depends_on(load.index, variable::kMatrix)));
  }
  return loads;
}

// A warp holds a whole part that the epilogue reduces. A thin tile's warps lie side by side, so
// that few decode the same codes, and then share out K as far as their rows fit in a stage.
MmaWarps mma_warps(const MatmulWork& work, const Tile& tile) {
  if (!has_thin_tiles(work)) return work.part > 64 ? MmaWarps{4, 1, 1} : MmaWarps{2, 2, 1};
  const int across = tile.columns / std::max(work.part, 32);
  const int down = tile.rows == 64 && across < 4 ? 2 : 1;
  // Eight warps have the registers for 32 sums a thread.
  const int most = tile.rows * tile.columns > 1024 * down * across ? 4 : 8;
  return {down, across, std::min(most / (down * across), tile.rows == 64 ? 2 : 4)};
}

// With mma, a stage is about 20 KB.
int stage_depth(const MatmulWork& work, const Tile& tile) {
  if (!is_wgmma(work) && work.encoding) {
    const int in_a_box = 8 * work.encoding->per_packet();  // of TMA's
    return std::max(64 * mma_warps(work, tile).deep, uses_tma(work) ? in_a_box : 0);
  }
  return is_wgmma(work) || tile.rows + tile.columns == 128 ? 64 : 32;
}

int steps_of_codes(const MatmulWork& work, const Tile& tile) {
  constexpr int kBytesOnTheirWay = 24 << 10;
  return std::clamp(kBytesOnTheirWay / (tile.columns * step_bytes(work)), 2, 12);
}

int shared_bytes(const MatmulWork& work, const Tile& tile) {
  const int lines = tile.rows + tile.columns;
  // Each packet of codes has its scale and zero point beside it.
  const int codes = work.encoding
                        ? tile.columns * stage_depth(work, tile) / work.encoding->per_packet() *
                                  (work.encoding->group > 0 ? 20 : 16) +
                              16
                        : 0;
  if (is_wgmma(work))
    return tile.stages * work.planes * lines * 128 + 1024 +
           divide_up(int64_t{codes} * steps_of_codes(work, tile), 1024) * 1024;
  const int depth = stage_depth(work, tile);
  const auto slab = [&](int count, bool transposed) {
    return padded_tile_bytes(DType::f16, transposed ? depth : count, transposed ? count : depth);
  };
  const MmaWarps warps = mma_warps(work, tile);
  const int shared_sums = (warps.deep - 1) * tile.rows * tile.columns * 4;
  const int stage = uses_tma(work)
                        ? divide_up(tile.rows * depth * 2 + codes, 1024) * 1024
                        : slab(tile.rows, work.transposed_left) +
                              (work.encoding ? codes : slab(tile.columns, work.transposed_right));
  return std::max(tile.stages * stage, shared_sums);
}

int fetch_ahead(const MatmulWork& work, const Tile& tile) {
  const MmaWarps warps = mma_warps(work, tile);
  const int threads = is_wgmma(work) ? threads_of(work, tile) : 32 * warps.down * warps.across;
  const bool thin = is_thin(work, tile);
  const int rows = thin && is_wgmma(work) ? 64 : tile.rows;
  const int rows_held = rows * (is_wgmma(work) ? 4 : 4 * warps.across) / threads;  // by each thread
  const int sums = (work.planes > 1 ? 2 : 1) * rows * tile.columns / threads;
  const int spare_registers =
      (thin ? kThinRegisters : kUsableRegisters - (work.encoding ? kDecodersRegisters : 0)) - sums -
      rows_held * work.row_values;
  return std::max(spare_registers / std::max(work.loads.registers * runs_in_piece(work), 1), 1);
}

std::vector<Tile> rank_tiles(const MatmulWork& work) {
  std::vector<Tile> tiles = is_wgmma(work) ? rank_wgmma_tiles(work) : rank_mma_tiles(work);
  // A norm's values stay in registers. With none to spare, the epilogue spills.
  if (work.row_values > 0 || (work.part > 1 && work.loads.reads_activations))
    std::stable_partition(tiles.begin(), tiles.end(),
                          [&](const Tile& tile) { return fetch_ahead(work, tile) > 1; });
  std::vector<Tile> longer;
  for (Tile& tile : tiles) {
    const bool thin = is_thin(work, tile);
    tile.stages = is_wgmma(work) || thin ? 12 : 4;  // mma has two blocks on a multiprocessor
    const int64_t room = work.target.max_shared_bytes();
    // A thin tile leaves room for the next kernel's block, if three stages then fit.
    while (shared_bytes(work, tile) >
           (thin && tile.stages > 3 ? std::min<int64_t>(kThinBytes, room) : room))
      --tile.stages;
    if (thin) continue;
    // A long pipeline of stages is faster only if it holds all of K.
    if (tile.stages <= kUsualStages || tile.stages >= divide_up(work.depth, 64)) continue;
    longer.push_back(tile);
    tile.stages = kUsualStages;
  }
  std::erase_if(tiles, [](const Tile& tile) { return tile.stages < 2; });
  tiles.insert(tiles.end(), longer.begin(), longer.end());
  return tiles;
}

bool gains_by_norm(const MatmulWork& work) {
  constexpr int64_t kMostElements = 1 << 20;
  return work.target.tier == Tier::wgmma &&
         work.rows <= kMostElements / std::max<int64_t>(work.columns, 1) &&
         rank_splits(work, false).front() == 1;
}

std::vector<int> splits_that_fit(const MatmulWork& work) {
  // A result that fills the card with large tiles gains nothing from split-K.
  const bool is_large =
      work.rows > kTypicalMultiprocessors * 128 * 128 / std::max<int64_t>(work.columns, 1);
  std::vector<int> fit = {1};
  for (const int splits : {2, 3, 4, 8}) {
    if (!is_large && work.depth % 128 == 0 && work.depth % (int64_t{splits} * 64) == 0)
      fit.push_back(splits);
  }
  return fit;
}

double split_cycles(const MatmulWork& work, int64_t splits, int64_t depth, bool takes_a_launch) {
  constexpr int kLeastDepth = 512;       // K of one split; below it, fixed costs dominate
  constexpr double kBytesInACycle = 12;  // that a multiprocessor moves to or from L2
  if (splits > 1 && depth * work.planes < kLeastDepth) return INFINITY;
  MatmulWork split = work;
  split.matrices *= splits;
  split.depth = depth;
  const double time = cycles(split, rank_tiles(split).front());
  if (splits == 1) return time;
  const double bytes = 2.0 * sizeof(float) * static_cast<double>(split.matrices) *
                       static_cast<double>(work.rows) * static_cast<double>(work.columns);
  return time + bytes / kBytesInACycle / static_cast<double>(work.multiprocessors) +
         (takes_a_launch ? work.costs().launch_cycles + work.costs().memory_latency : 0);
}

std::vector<int> rank_splits(const MatmulWork& work, bool takes_a_launch) {
  std::multimap<double, int> ways;
  for (const int splits : splits_that_fit(work))
    ways.emplace(split_cycles(work, splits, work.depth / splits, takes_a_launch), splits);
  return fastest_first(ways);
}

}  // namespace tinyfuse
