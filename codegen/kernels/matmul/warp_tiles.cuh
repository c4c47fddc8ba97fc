// The main loop of the matmuls that use mma.sync.
//
// Each warp takes a part of its block's tile. Where a tile is too small for all of them, they also
// share out K. A ring of stages is kept filled, so that the operands of the next kStages - 1 steps
// are on their way while one is multiplied.
#pragma once

#include "base/ptx_copy.cuh"
#include "matmul/tile_epilogue.cuh"

template <class Kernel>
using WarpEpilogue = TileEpilogue<Kernel, Kernel::kWarpRows / 16, 16, Kernel::kWarpColumns>;

// Adds up the sums of the warps that shared out K, in a fixed order. The first of them get the
// total.
template <class Kernel, int Shares, int Bands, int Held>
DEVICE void merge_shares(float (&sums)[Bands][Held]) {
  constexpr int kThreads = Kernel::kThreads / Shares;
  auto& others = shared_memory<float[Shares - 1][Bands * Held][kThreads]>();
  static_assert(sizeof(others) <= Kernel::kSharedBytes);
  const int share = threadIdx.x / kThreads;
  __syncthreads();  // This memory held the ring.
#pragma unroll
  for (int i = 0; i < Bands * Held; ++i) {
    if (share > 0) others[share - 1][i][threadIdx.x % kThreads] = sums[i / Held][i % Held];
  }
  __syncthreads();
  if (share > 0) return;
#pragma unroll
  for (int i = 0; i < Bands * Held; ++i) {
#pragma unroll
    for (const auto& other : others) sums[i / Held][i % Held] += other[i][threadIdx.x];
  }
}

// A Stage holds both operands over one step along K. It starts filling each, and adds a warp's
// products over kDepthAtOnce of that step. One that cp.async does not fill has a barrier, `full`.
template <class Stage, class Kernel, class Left, class Right>
DEVICE void multiply_stages(const Kernel& kernel, Left left, Right right) {
  using Index = typename Kernel::Index;
  constexpr int kStages = Kernel::kStages;
  constexpr int kDepth = Kernel::kTileDepth;
  constexpr int kAcross = Kernel::kTileColumns / Kernel::kWarpColumns;
  constexpr int kInTile = kAcross * Kernel::kTileRows / Kernel::kWarpRows;  // warps
  constexpr int kShares = Kernel::kThreads / 32 / kInTile;                  // of a step
  constexpr bool kHasBarrier = requires { &Stage::full; };
  static_assert(kStages * sizeof(Stage) <= Kernel::kSharedBytes);
  Stage* const stages = &shared_memory<Stage>();
  start_next_kernel();
  if constexpr (kHasBarrier) {
    if (threadIdx.x < kStages) stages[threadIdx.x].init();
    __syncthreads();
  }

  const Corner<Index> corner = corner_of<Kernel::kTileRows>(kernel, static_cast<Index>(blockIdx.x));
  const int steps = ceil_div(kernel.depth(), kDepth);
  const auto fill = [&](int step, bool fills_left, bool fills_right) {
    if (step >= steps) return;
    const Index k = static_cast<Index>(step) * kDepth;
    if (fills_left) stages[step % kStages].start_left(kernel, left, corner, k);
    if (fills_right) stages[step % kStages].start_right(kernel, right, corner, k);
  };
  // Weights fill the ring while the kernel ahead runs.
  for (int step = 0; step < kStages - 1; ++step) fill(step, false, Stage::kRightIsWeight);
  wait_for_earlier_kernels();
  // Every step commits a group, even an empty one, so that copy_wait can count them.
  for (int step = 0; step < kStages - 1; ++step) {
    fill(step, true, !Stage::kRightIsWeight);
    copy_commit();
  }

  const int warp = threadIdx.x / 32;
  const int share = kShares == 1 ? 0 : warp / kInTile;
  const int first_row = (warp - share * kInTile) / kAcross * Kernel::kWarpRows;
  const int first_column = warp % kAcross * Kernel::kWarpColumns;
  const WarpEpilogue<Kernel> epilogue{
      kernel, {corner.matrix, corner.row + first_row, corner.column + first_column}};
  const auto row_values = epilogue.summarise_rows();
  // Only a small tile has the registers for its epilogue's loads to start so early.
  typename WarpEpilogue<Kernel>::Ahead ahead;
  if (kShares > 1 && share == 0) ahead = epilogue.fetch_ahead();
  typename WarpEpilogue<Kernel>::Sums sums = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    // Past this barrier no warp still reads the last step's stage.
    copy_wait<kStages - 2>();
    __syncthreads();
    fill(step + kStages - 1, true, true);
    copy_commit();
    Stage& stage = stages[step % kStages];
    if constexpr (kHasBarrier) barrier_wait(stage.full, step / kStages % 2);
#pragma unroll
    for (int own = 0; own < kDepth / kShares; own += Stage::kDepthAtOnce) {
      // Past the end of one part of a split K, TMA may bring the next part's values.
      const int k = share * kDepth / kShares + own;
      if (!kHasBarrier || kernel.depth() % kDepth == 0 || step * kDepth + k < kernel.depth())
        stage.multiply(sums, first_row, first_column, k);
    }
  }
  if constexpr (kShares > 1) merge_shares<Kernel, kShares>(sums);
  if constexpr (kShares == 1) ahead = epilogue.fetch_ahead();
  if (share == 0) epilogue.finish(sums, row_values, ahead);
}
