// Multiplies up to 64 rows by a weight that is stored in 8 or 4 bits, on Hopper.
//
// wgmma would read the weight from shared memory, and so few rows give it too few products to hide
// decoding it there. So this is warp_tiles.cuh, whose warps decode into registers, fed by TMA.
#pragma once

#include "base/tile.cuh"
#include "matmul/encoded.cuh"
#include "matmul/warp_tiles.cuh"

// The map reads each two bytes of codes as one value. Scales and zero points come by cp.async.
struct MappedCodes {
  const i8* columns;
  const TensorMap& map;
};

template <class Kernel>
struct MappedCodeStage {
  using Index = typename Kernel::Index;
  static constexpr bool kRightIsWeight = true;
  static constexpr int kDepthAtOnce = 64;
  static constexpr int kInPair = 16 / Kernel::kBits;  // codes in two bytes
  static constexpr int kLeftTiles = Kernel::kTileDepth / 64;
  Tile<Kernel::kTileRows> left[kLeftTiles];
  Tile<Kernel::kTileColumns> codes[kLeftTiles / kInPair];
  GroupSlab<Kernel, Kernel::kTileColumns, Kernel::kTileDepth, Kernel::kThreads> groups;
  Barrier full;

  DEVICE void init() {
    barrier_init(full, 2);
    fence_async();
  }

  DEVICE void start_left(const Kernel& kernel, const TensorMap* map, Corner<Index> corner, int k) {
    if (own_warp() != 0 || !elect_one()) return;
    const MatrixPlace at(kernel.left_inner(corner.matrix), kernel.left_outer(corner.matrix));
    if constexpr (requires { kernel.left_shift(0); }) k += kernel.left_shift(corner.matrix);
    barrier_arrive_expecting(full, sizeof(left));
#pragma unroll
    for (int i = 0; i < kLeftTiles; ++i)
      load_tile(&left[i], *map, full, k + 64 * i, at.inner, corner.row, at.outer);
  }

  DEVICE void start_right(const Kernel& kernel, MappedCodes right, Corner<Index> corner, int k) {
    const u32 first = kernel.right_start(corner.matrix);
    groups.start_fill({right.columns, first}, corner.column, k, [](int line) { return line; });
    if (own_warp() != 1 || !elect_one()) return;
    barrier_arrive_expecting(full, sizeof(codes));
#pragma unroll
    for (int i = 0; i < kLeftTiles / kInPair; ++i)
      load_tile(&codes[i], right.map, full, (first + k) / kInPair + 64 * i, corner.column, 0);
  }

  // The columns lie in order, so they are dealt out as they are read.
  template <class Sums>
  DEVICE void multiply(Sums& sums, int row, int column, int k) {
    const auto line = [&](int i) { return column + WarpEpilogue<Kernel>::dealt(i); };
    multiply_codes<Kernel>(
        sums, k, [&](int i, u32 packet) { return left[packet / 8].packet(row + i, packet % 8); },
        [&](int i, u32 packet) { return &codes[packet / 8].packet(line(i), packet % 8); },
        [&](int i, u32 packet) { return groups.group(line(i), packet); });
  }
};

template <MatmulKernel Kernel>
DEVICE void matmul_thin_encoded(const Kernel& kernel, const TensorMap& left, const i8* right,
                                const TensorMap& right_map) {
  if (own_warp() == 0 && elect_one()) prefetch_map(left);
  multiply_stages<MappedCodeStage<Kernel>>(kernel, &left, MappedCodes{right, right_map});
}
