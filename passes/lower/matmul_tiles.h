// Models the cost of a matmul on tensor cores: which tiles fit it, and how long each would take.
#pragma once

#include "ir/bind.h"
#include "ir/graph.h"
#include "ir/plan/kernel.h"
#include "passes/lower/tiles.h"

namespace tinyfuse {

// What an epilogue loads for each run of `width` columns.
struct EpilogueLoads {
  int width = 1;
  int registers = 0;
  bool reads_activations = false;  // a value for each sum, as a residual is
};
EpilogueLoads count_loads(const Function& epilogue, const Kernel& kernel, int width);

// A matmul at its typical sizes, on a card.
struct MatmulWork {
  Target target;
  int64_t multiprocessors;
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  EpilogueLoads loads;
  int part = 1;        // columns that its epilogue reduces together, which one warp must hold
  int row_values = 0;  // that its epilogue is given for each row
  bool transposed_left = false;
  bool transposed_right = false;
  int planes = 1;                          // in each operand: 3 where f32 is split into parts
  std::optional<WeightEncoding> encoding;  // of the right operand
  int64_t stack_unit = 0;  // if that is a stack, what divides the columns of each of its matrices
  bool straddles = false;  // an operand's rows are no whole lines of L2, so most loads touch two

  const CardCosts& costs() const { return target.card().costs; }
  // The sizes as TileChooser takes them. Split-K leaves them as they are.
  std::vector<int64_t> sizes() const { return {rows, columns, matrices * depth}; }
};

// Whether a node multiplies by one whole weight, in 16-bit tiles on tensor cores.
bool is_tiled_by_weight(const Graph& graph, NodeId id, const Target& target,
                        const Bindings& typical);
// The work of a matmul whose right operand is one matrix.
MatmulWork work_by_weight(const Graph& graph, NodeId id, const Target& target,
                          const TileChooser& tiles, const Bindings& typical);

inline constexpr int kThinRows = 64;

// Whether its products are wgmma's, and not mma's.
inline bool is_wgmma(const MatmulWork& work) {
  return work.target.tier == Tier::wgmma && !(work.encoding && work.rows <= kThinRows);
}

// Whether a wgmma tile has one warpgroup, and leaves room for another kernel's blocks.
inline bool is_thin(const Tile& tile) { return tile.rows <= kThinRows && !tile.ping_pong; }

// The tiles of the target's template that fit, the best first. Each also fits with fewer stages.
std::vector<Tile> rank_tiles(const MatmulWork& work);
// The split-K factors that fit, 1 included.
std::vector<int> splits_that_fit(const MatmulWork& work);
// The cycles of the work as `splits` matmuls that each have a K of `depth`, and of summing them.
double split_cycles(const MatmulWork& work, int64_t splits, int64_t depth, bool takes_a_launch);
// Those factors, best first. Summing the splits takes a launch, unless another kernel can do it.
std::vector<int> rank_splits(const MatmulWork& work, bool takes_a_launch);
// Whether the matmul gains by computing the sums of the norm after it. That saves a launch, but
// costs more than it saves in a large or a split-K matmul.
bool gains_by_norm(const MatmulWork& work);

// How the warps of an mma block share out its tile's rows and columns, and each step along K.
struct MmaWarps {
  int down;
  int across;
  int deep;
};
MmaWarps mma_warps(const MatmulWork& work, const Tile& tile);

int stage_depth(const MatmulWork& work, const Tile& tile);
// The steps whose codes are on their way to a wgmma block that decodes them.
int steps_of_codes(const MatmulWork& work, const Tile& tile);
int shared_bytes(const MatmulWork& work, const Tile& tile);
// The pieces of the epilogue whose loads fit in the spare registers.
int fetch_ahead(const MatmulWork& work, const Tile& tile);

}  // namespace tinyfuse
