// Finds the fastest tile of each tensor-core kernel, by trying the cost model's best on the GPU.
//
// It tries the first eight tiles, the best with three stages, every other split, and the fused norm
// or its absence. A time is that of a whole call of the program, since a kernel alone would find
// its weights in L2 and would overlap no neighbour.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/load/source.h"
#include "runtime/cuda/driver.h"

namespace tinyfuse {

struct Candidate {
  Tile tile;
  double microseconds = 0;  // of a whole call of the program, with every such launch on this tile
  std::string refusal;      // if it has no time
};

// The kernels of one name and size in one program.
struct TunedKernel {
  std::string key;
  std::vector<Candidate> candidates;  // the cost model's choice first
  bool is_from_cache = false;

  const Candidate& winner() const;
};

// `chosen` must be for this GPU. Tiles that it sets by hand are left alone. It needs no weights.
std::vector<TunedKernel> tune(const Source& source, CompileOptions chosen, const Gpu& gpu,
                              const Options& options);

// For TileSettings::tuned.
std::map<std::string, Tile> winners_of(const std::vector<TunedKernel>& kernels);

}  // namespace tinyfuse
