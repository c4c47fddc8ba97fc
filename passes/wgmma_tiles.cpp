// The estimate counts whole waves of tiles over the card, in cycles of an H100.
#include "passes/wgmma_tiles.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "passes/schedule.h"

namespace tinyfuse {
namespace {

constexpr int kUsableRegisters = 216;  // of a consumer's 240
constexpr int kMemoryLatency = 800;

int threads_of(const WgmmaTile& tile) { return tile.ping_pong ? 128 : 256; }

// A tile takes as long as its products or its loads, whichever is longer, and then its epilogue.
// Ping-pong hides all but the last epilogue behind the next tile.
double cycles(const WgmmaTile& tile, const MatmulSizes& sizes, int width, bool reads_inputs) {
  const double tiles = static_cast<double>(sizes.matrices) * divide_up(sizes.rows, tile.rows) *
                       divide_up(sizes.columns, tile.columns);
  const double waves = std::ceil(tiles / kTypicalMultiprocessors);
  const double area = tile.rows * tile.columns;
  const double products =
      divide_up(sizes.depth, 64) * std::max(area / 32, 2.4 * (tile.rows + tile.columns));
  const double round_trips =
      reads_inputs ? area / (threads_of(tile) * width * tile.fetch_ahead) : 0;
  const double traffic = reads_inputs ? 0.4 * area : 0;  // at one multiprocessor's share of memory
  const double epilogue =
      std::max(32 * area / threads_of(tile) + round_trips * kMemoryLatency, traffic);
  return tile.ping_pong ? waves * products + epilogue : waves * (products + epilogue);
}

}  // namespace

WgmmaTile choose_wgmma_tile(const MatmulSizes& sizes, const Function& epilogue,
                            const Kernel& kernel) {
  int fetched_registers = 0;
  bool reads_inputs = false;
  for (const Instruction& load : epilogue.body) {
    if (load.code != Opcode::load) continue;
    fetched_registers += load.whole_vector ? divide_up(epilogue.width * size_of(load.dtype), 4) : 1;
    reads_inputs = reads_inputs || (load.whole_vector && kernel.parameters[load.parameter].kind !=
                                                             Parameter::Kind::weight);
  }
  std::array<WgmmaTile, 6> tiles = {{{128, 192, true},
                                     {128, 128, true},
                                     {128, 192, false},
                                     {128, 128, false},
                                     {128, 64, false},
                                     {64, 64, true}}};
  for (WgmmaTile& tile : tiles) {
    const int spare_registers = kUsableRegisters - tile.rows * tile.columns / threads_of(tile);
    tile.fetch_ahead = std::max(spare_registers / std::max(fetched_registers, 1), 1);
  }
  return *std::min_element(tiles.begin(), tiles.end(), [&](const WgmmaTile& a, const WgmmaTile& b) {
    return cycles(a, sizes, epilogue.width, reads_inputs) <
           cycles(b, sizes, epilogue.width, reads_inputs);
  });
}

}  // namespace tinyfuse
