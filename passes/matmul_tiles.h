// Picks the tile of a matmul on tensor cores.
#pragma once

#include "ir/kernel.h"

namespace tinyfuse {

struct MatmulSizes {
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// What an epilogue loads for each run of `width` columns.
struct EpilogueLoads {
  int width = 1;
  int registers = 0;
  bool reads_activations = false;  // a value for each sum, as a residual is
};
EpilogueLoads count_loads(const Function& epilogue, const Kernel& kernel, int width);

struct MatmulTile {
  int rows;
  int columns;
  bool ping_pong = false;
  int fetch_ahead = 1;  // runs of the epilogue whose loads fit in the spare registers
};

MatmulTile choose_mma_tile(const MatmulSizes& sizes, const EpilogueLoads& loads);
MatmulTile choose_wgmma_tile(const MatmulSizes& sizes, const EpilogueLoads& loads);

}  // namespace tinyfuse
