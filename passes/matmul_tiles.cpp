// The estimate counts whole waves of tiles over the card, in cycles of an H100.
#include "passes/matmul_tiles.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "passes/rewrite.h"
#include "passes/schedule.h"

namespace tinyfuse {
namespace {

constexpr int kUsableRegisters = 216;  // of a thread's 240 or more
constexpr int kMostSums = 192;         // in those
constexpr int kMostStages = 12;
constexpr int kMemoryLatency = 800;
constexpr int kMemoryBytes = 1700;  // in a cycle
constexpr int kLaunch = 3000;       // from the end of one kernel to the first product of the next

constexpr std::array<int, 9> kWgmmaColumns = {32, 64, 96, 128, 144, 160, 192, 224, 256};

// The estimate is fitted to these. Any other must be predicted to beat them by kDoubt.
constexpr std::array<Tile, 6> kFitted = {
    {{128, 192, true}, {128, 128, true}, {128, 192}, {128, 128}, {128, 64}, {64, 64, true}}};
constexpr double kDoubt = 1.25;

bool is_wgmma(const MatmulWork& work) { return work.target.tier == Tier::wgmma; }

int threads_of(const MatmulWork& work, const Tile& tile) {
  return is_wgmma(work) && !tile.ping_pong ? 256 : 128;
}

double count_tiles(const MatmulWork& work, const Tile& tile) {
  return static_cast<double>(work.matrices) * divide_up(work.rows, tile.rows) *
         divide_up(work.columns, tile.columns);
}

// A tile takes as long as its products or its loads, whichever is longer, and then its epilogue.
// Ping-pong hides all but the last epilogue behind the next tile.
double cycles(const MatmulWork& work, const Tile& tile) {
  const double waves =
      std::ceil(count_tiles(work, tile) / static_cast<double>(work.multiprocessors));
  const double area = tile.rows * tile.columns;
  const double each = area / threads_of(work, tile);
  const double products =
      divide_up(work.depth, 64) * std::max(area / 32, 2.4 * (tile.rows + tile.columns));
  const double round_trips =
      work.loads.reads_activations ? each / (work.loads.width * fetch_ahead(work, tile)) : 0;
  // At one multiprocessor's share of memory.
  const double traffic = work.loads.reads_activations ? 0.4 * area : 0;
  const double epilogue = std::max(32 * each + round_trips * kMemoryLatency, traffic);
  const double busy = waves * products + (tile.ping_pong ? 1 : waves) * epilogue;
  // No tile gets a weight out of memory sooner, and the two overlap less as they near each other.
  const double reading = 2.0 * static_cast<double>(work.matrices) *
                         static_cast<double>(work.columns) * static_cast<double>(work.depth) /
                         kMemoryBytes;
  const bool is_fitted =
      std::ranges::count(kFitted, Tile{tile.rows, tile.columns, tile.ping_pong}) > 0;
  return (kLaunch + std::hypot(busy, reading)) * (is_fitted || !is_wgmma(work) ? 1 : kDoubt);
}

std::vector<Tile> rank_wgmma_tiles(const MatmulWork& work) {
  std::vector<Tile> tiles(kFitted.begin(), kFitted.end());
  for (const Tile& kind : {Tile{128, 0, true}, Tile{128}, Tile{256}, Tile{64, 0, true}}) {
    for (const int columns : kWgmmaColumns) {
      const Tile tile{kind.rows, columns, kind.ping_pong};
      if (tile.rows * columns <= kMostSums * threads_of(work, tile) &&
          std::ranges::count(tiles, tile) == 0)
        tiles.push_back(tile);
    }
  }
  std::erase_if(tiles, [&](const Tile& tile) { return tile.columns % work.part != 0; });
  std::ranges::stable_sort(tiles, {}, [&](const Tile& tile) { return cycles(work, tile); });
  return tiles;
}

// The large tile reads half as much for each product, but there must be enough to fill the card.
std::vector<Tile> rank_mma_tiles(const MatmulWork& work) {
  std::vector<Tile> tiles = {{128, 128}, {128, 64}, {64, 128}, {64, 64}};
  if (count_tiles(work, tiles[0]) < static_cast<double>(work.multiprocessors))
    std::ranges::reverse(tiles);
  std::erase_if(tiles, [&](const Tile& tile) { return tile.columns / 2 % work.part != 0; });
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
         !has_few_rows(operands_of(graph, id)[0].rows(graph), right, target, typical);
}

MatmulWork work_by_weight(const Graph& graph, NodeId id, const Target& target,
                          const TileChooser& tiles, const Bindings& typical) {
  const Shape& right = graph[graph[id].inputs[1]].shape();
  return {target,
          tiles.multiprocessors,
          1,
          evaluate(operands_of(graph, id)[0].rows(graph), typical),
          evaluate(right[1], typical),
          evaluate(right[0], typical)};
}

EpilogueLoads count_loads(const Function& epilogue, const Kernel& kernel, int width) {
  EpilogueLoads loads{width};
  for (const Instruction& load : epilogue.body) {
    if (load.code != Opcode::load) continue;
    loads.registers +=
        load.whole_vector ? divide_up(int64_t{epilogue.width} * size_of(load.dtype), 4) : 1;
    loads.reads_activations =
        loads.reads_activations ||
        (load.whole_vector && kernel.parameters[load.parameter].kind != Parameter::Kind::weight);
  }
  return loads;
}

// With mma, a stage is at most about 20 KB.
int stage_depth(const MatmulWork& work, const Tile& tile) {
  return is_wgmma(work) || tile.rows + tile.columns == 128 ? 64 : 32;
}

int shared_bytes(const MatmulWork& work, const Tile& tile) {
  const int lines = tile.rows + tile.columns;
  return is_wgmma(work)
             ? tile.stages * lines * 128 + 1024
             : tile.stages * padded_tile_bytes(DType::f16, lines, stage_depth(work, tile));
}

int fetch_ahead(const MatmulWork& work, const Tile& tile) {
  const int threads = threads_of(work, tile);
  const int rows_held = tile.rows * (is_wgmma(work) ? 4 : 8) / threads;  // by each thread
  const int spare_registers =
      kUsableRegisters - tile.rows * tile.columns / threads - rows_held * work.row_values;
  return std::max(spare_registers / std::max(work.loads.registers, 1), 1);
}

std::vector<Tile> rank_tiles(const MatmulWork& work) {
  std::vector<Tile> tiles = is_wgmma(work) ? rank_wgmma_tiles(work) : rank_mma_tiles(work);
  // A norm's values for each row stay in registers. With no room to spare, the epilogue spills.
  if (work.row_values > 0)
    std::stable_partition(tiles.begin(), tiles.end(),
                          [&](const Tile& tile) { return fetch_ahead(work, tile) > 1; });
  for (Tile& tile : tiles) {
    tile.stages = is_wgmma(work) ? kMostStages : 4;  // mma has two blocks on a multiprocessor
    while (shared_bytes(work, tile) > work.target.max_shared_bytes()) --tile.stages;
  }
  return tiles;
}

std::vector<int> rank_splits(const MatmulWork& work, bool takes_a_launch) {
  constexpr int kLeastDepth = 512;       // of a part; below it, fixed costs are most of a kernel
  constexpr double kBytesInACycle = 12;  // that a multiprocessor moves to or from L2
  // A result that fills the card with large tiles has nothing to gain.
  if (work.rows > kTypicalMultiprocessors * 128 * 128 / std::max<int64_t>(work.columns, 1))
    return {1};
  std::vector<std::pair<double, int>> ways;
  for (const int splits : {1, 2, 3, 4, 8}) {
    if (splits > 1 && work.depth % (int64_t{splits} * 64) != 0) continue;
    MatmulWork split = work;
    split.matrices = splits;
    split.depth = work.depth / splits;
    double time = cycles(split, rank_tiles(split).front());
    if (splits > 1) {
      const double bytes = 2.0 * sizeof(float) * splits * static_cast<double>(work.rows) *
                           static_cast<double>(work.columns);
      time += bytes / kBytesInACycle / static_cast<double>(work.multiprocessors);
      time += takes_a_launch ? kLaunch + kMemoryLatency : 0;
      time = split.depth < kLeastDepth ? INFINITY : time;
    }
    ways.emplace_back(time, splits);
  }
  std::ranges::sort(ways);
  std::vector<int> ranked(ways.size());
  std::ranges::transform(ways, ranked.begin(), &std::pair<double, int>::second);
  return ranked;
}

}  // namespace tinyfuse
