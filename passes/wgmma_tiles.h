// Picks the tile of a wgmma matmul from an estimate of its time.
#pragma once

#include "ir/kernel.h"

namespace tinyfuse {

struct MatmulSizes {
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

struct WgmmaTile {
  int rows;
  int columns;
  bool ping_pong;
  int fetch_ahead = 1;  // calls of the epilogue whose loads fit in the spare registers
};

// `epilogue` is vectorised, and its parameters are the kernel's.
WgmmaTile choose_wgmma_tile(const MatmulSizes& sizes, const Function& epilogue,
                            const Kernel& kernel);

}  // namespace tinyfuse
