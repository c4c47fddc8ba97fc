// The estimate counts whole waves of tiles over the card, in cycles of an H100.
#include "passes/matmul_tiles.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "passes/schedule.h"

namespace tinyfuse {
namespace {

constexpr int kUsableRegisters = 216;  // of a thread's 240 or more
constexpr int kMemoryLatency = 800;

int threads_of(const MatmulTile& tile) { return tile.ping_pong ? 128 : 256; }

double count_tiles(const MatmulTile& tile, const MatmulSizes& sizes) {
  return static_cast<double>(sizes.matrices) * divide_up(sizes.rows, tile.rows) *
         divide_up(sizes.columns, tile.columns);
}

void set_fetch_ahead(MatmulTile& tile, int threads, const EpilogueLoads& loads) {
  const int spare_registers = kUsableRegisters - tile.rows * tile.columns / threads;
  tile.fetch_ahead = std::max(spare_registers / std::max(loads.registers, 1), 1);
}

// A tile takes as long as its products or its loads, whichever is longer, and then its epilogue.
// Ping-pong hides all but the last epilogue behind the next tile.
double cycles(const MatmulTile& tile, const MatmulSizes& sizes, const EpilogueLoads& loads) {
  const double waves = std::ceil(count_tiles(tile, sizes) / kTypicalMultiprocessors);
  const double area = tile.rows * tile.columns;
  const double products =
      divide_up(sizes.depth, 64) * std::max(area / 32, 2.4 * (tile.rows + tile.columns));
  const double round_trips =
      loads.reads_activations ? area / (threads_of(tile) * loads.width * tile.fetch_ahead) : 0;
  // At one multiprocessor's share of memory.
  const double traffic = loads.reads_activations ? 0.4 * area : 0;
  const double epilogue =
      std::max(32 * area / threads_of(tile) + round_trips * kMemoryLatency, traffic);
  return tile.ping_pong ? waves * products + epilogue : waves * (products + epilogue);
}

}  // namespace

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

// The large tile reads half as much for each product, but there must be enough to fill the card.
MatmulTile choose_mma_tile(const MatmulSizes& sizes, const EpilogueLoads& loads) {
  MatmulTile tile{128, 128};
  if (count_tiles(tile, sizes) < kTypicalMultiprocessors) tile = {64, 64};
  set_fetch_ahead(tile, 128, loads);
  return tile;
}

MatmulTile choose_wgmma_tile(const MatmulSizes& sizes, const EpilogueLoads& loads) {
  std::array<MatmulTile, 6> tiles = {{{128, 192, true},
                                      {128, 128, true},
                                      {128, 192, false},
                                      {128, 128, false},
                                      {128, 64, false},
                                      {64, 64, true}}};
  for (MatmulTile& tile : tiles) set_fetch_ahead(tile, threads_of(tile), loads);
  return *std::min_element(tiles.begin(), tiles.end(),
                           [&](const MatmulTile& a, const MatmulTile& b) {
                             return cycles(a, sizes, loads) < cycles(b, sizes, loads);
                           });
}

}  // namespace tinyfuse
