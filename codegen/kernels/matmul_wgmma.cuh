// Matmul on Hopper's tensor cores.
//
// One block stays on each multiprocessor and walks the tiles. One of its threads feeds a ring of
// stages by TMA, and two warpgroups multiply. With kPingPong they take turns on different tiles, so
// that one's epilogue hides behind the other's products. Without it they share each tile.
#pragma once

#include "tile.cuh"
#include "tile_epilogue.cuh"

template <class Kernel>
struct WgmmaMatmul {
  using Index = typename Kernel::Index;
  static constexpr int kRows = Kernel::kTileRows;
  static constexpr int kColumns = Kernel::kTileColumns;
  static constexpr int kWidth = Kernel::kWidth;
  static constexpr int kBands = kRows / (Kernel::kPingPong ? 64 : 128);  // of 64 rows, a warpgroup
  using Epilogue = TileEpilogue<Kernel, kBands, 64, kColumns>;
  using Sums = typename Epilogue::Sums;

  struct Stage {
    Tile<kRows> left;
    Tile<kColumns> right;
  };
  using Ring = Pipeline<Stage, Kernel::kStages>;

  const Kernel& kernel;
  Ring& ring = shared_memory<Ring>();
  const Index tiles =
      kernel.matrices() * ceil_div(kernel.rows(), kRows) * ceil_div(kernel.columns(), kColumns);
  const int steps = ceil_div(kernel.depth(), 64);

  DEVICE Index tile_of(int turn) const { return blockIdx.x + static_cast<Index>(turn) * gridDim.x; }

  DEVICE void load_right(const TensorMap& right, const Corner<Index>& corner, u32 step, int k) {
    Barrier& full = ring.acquire(step);
    Tile<kColumns>& to = ring.stage(step).right;
    if constexpr (kWidth <= 2) {
      load_matrix_tile(to, right, full, kernel.right_start(corner.matrix), corner.column, k);
    } else {
      // This map deals the columns out, as tile_epilogue.cuh describes.
      load_tile(&to, right, full, k, 0, 0, 0, corner.column / (4 * kWidth));
    }
  }

  // Weights fill the ring while the kernel ahead still runs.
  DEVICE void produce(const TensorMap& left, const TensorMap& right) {
    const u32 early = Kernel::kRightIsWeight ? min(steps, Kernel::kStages) : 0;
    for (u32 step = 0; step < early; ++step)
      load_right(right, corner_of(kernel, tile_of(0)), step, 64 * step);
    wait_for_earlier_kernels();
    u32 step = 0;
    for (int turn = 0; tile_of(turn) < tiles; ++turn) {
      const Corner<Index> corner = corner_of(kernel, tile_of(turn));
      const Index left_start = kernel.left_start(corner.matrix);
      for (int k = 0; k < 64 * steps; k += 64, ++step) {
        if (step >= early) load_right(right, corner, step, k);
        load_matrix_tile(ring.stage(step).left, left, ring.full[step % Kernel::kStages], left_start,
                         corner.row, k);
      }
    }
  }

  DEVICE void release(u32 step) {
    if (threadIdx.x % 128 == 0) ring.release(step);
  }

  // Returns with the last step's products still in flight.
  DEVICE void multiply(Sums& sums, u32 first_step, int first_row) {
#pragma unroll 1
    for (int i = 0; i < steps; ++i) {
      const Stage& stage = ring.stage(first_step + i);
      ring.wait(first_step + i);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 64; k += 16) {
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          wgmma(sums[band], stage.left.descriptor(first_row + 64 * band, k),
                stage.right.descriptor(0, k), i > 0 || k > 0, typename Kernel::Operand{});
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (i > 0) release(first_step + i - 1);
    }
  }

  DEVICE Epilogue epilogue_of(int turn, int first_row) const {
    Corner<Index> corner = corner_of(kernel, tile_of(turn));
    corner.row += first_row + threadIdx.x % 128 / 32 * 16;
    return Epilogue(kernel, corner);
  }

  DEVICE void consume(int group) {
    constexpr bool kPingPong = Kernel::kPingPong;
    const int first_row = kPingPong ? 0 : group * kRows / 2;
    for (int turn = kPingPong ? group : 0; tile_of(turn) < tiles; turn += kPingPong ? 2 : 1) {
      Sums sums;
      const u32 first_step = static_cast<u32>(turn) * steps;
      const auto rows = epilogue_of(turn, first_row).summarise_rows();
      if (kPingPong && turn > 0) named_barrier_wait(1 + group, 256);
      multiply(sums, first_step, first_row);
      if (kPingPong && tile_of(turn + 1) < tiles) named_barrier_arrive(2 - group, 256);

      epilogue_of(turn, first_row).finish(sums, rows, [&] {
        wgmma_wait<0>();
        release(first_step + steps - 1);
#pragma unroll
        for (int band = 0; band < kBands; ++band) pin(sums[band]);
      });
    }
  }
};

template <class Kernel>
DEVICE void matmul_wgmma(const Kernel& kernel, const TensorMap& left, const TensorMap& right) {
  WgmmaMatmul<Kernel> matmul{kernel};
  static_assert(sizeof(matmul.ring) <= Kernel::kSharedBytes && Kernel::kThreads == 384);
  start_next_kernel();
  if (threadIdx.x == 0) matmul.ring.init(Kernel::kPingPong ? 1 : 2);
  __syncthreads();

  // The shuffle tells the compiler that the whole warp takes one branch.
  const int group = __shfl_sync(~0u, static_cast<int>(threadIdx.x / 128), 0);
  if (group == 2) {
    lower_registers<24>();
    if (threadIdx.x == 256) matmul.produce(left, right);
  } else {
    raise_registers<240>();
    wait_for_earlier_kernels();
    matmul.consume(group);
  }
}
