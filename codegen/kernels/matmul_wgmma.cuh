// Matmul on Hopper's tensor cores.
//
// One block stays on each multiprocessor and walks the tiles. One of its threads feeds a ring of
// stages by TMA, and two warpgroups multiply. With kPingPong they take turns on different tiles, so
// that one's epilogue hides behind the other's products. Without it they share each tile.
#pragma once

#include "epilogue.cuh"
#include "tile.cuh"

template <class Kernel>
struct WgmmaMatmul {
  using Index = typename Kernel::Index;
  static constexpr int kRows = Kernel::kTileRows;
  static constexpr int kColumns = Kernel::kTileColumns;
  static constexpr int kWidth = Kernel::kWidth;
  static constexpr int kBands = kRows / (Kernel::kPingPong ? 64 : 128);  // of 64 rows, a warpgroup
  using Sums = float[kBands][kColumns / 2];

  struct Stage {
    Tile<kRows> left;
    Tile<kColumns> right;
  };
  using Ring = Pipeline<Stage, Kernel::kStages>;

  struct Corner {
    Index matrix;
    Index row;
    Index column;
  };

  const Kernel& kernel;
  Ring& ring = shared_memory<Ring>();
  const Index down = ceil_div(kernel.rows(), kRows);
  const Index across = ceil_div(kernel.columns(), kColumns);
  const Index tiles = kernel.matrices() * down * across;
  const int steps = ceil_div(kernel.depth(), 64);

  DEVICE Index tile_of(int turn) const { return blockIdx.x + static_cast<Index>(turn) * gridDim.x; }

  // Tiles that run together share a piece of the larger operand, which is then read once.
  DEVICE Corner corner_of(Index tile) const {
    const Index matrix = kernel.matrices() == 1 ? 0 : tile / (down * across);
    const Index within = tile - matrix * down * across;
    if (kernel.columns() > kernel.rows())
      return {matrix, within % down * kRows, within / down * kColumns};
    return {matrix, within / across * kRows, within % across * kColumns};
  }

  DEVICE void produce(const TensorMap& left, const TensorMap& right) {
    u32 step = 0;
    for (int turn = 0; tile_of(turn) < tiles; ++turn) {
      const Corner corner = corner_of(tile_of(turn));
      const Index left_start = kernel.left_start(corner.matrix);
      const Index right_start = kernel.right_start(corner.matrix);
      for (int k = 0; k < 64 * steps; k += 64, ++step) {
        Barrier& full = ring.acquire(step);
        Stage& stage = ring.stage(step);
        load_matrix_tile(stage.left, left, full, left_start, corner.row, k);
        if constexpr (kWidth <= 2) {
          load_matrix_tile(stage.right, right, full, right_start, corner.column, k);
        } else {
          // wgmma leaves a thread with pairs of columns that are 8 apart. This map deals the
          // columns out on their way in, so that those pairs make runs of kWidth: wide stores.
          load_tile(&stage.right, right, full, k, 0, 0, 0, corner.column / (4 * kWidth));
        }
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

  // A thread holds two rows of each band, and of each row a run of kWidth in every kSpan columns.
  static constexpr int kHeld = kWidth == 1 ? 2 : kWidth;
  static constexpr int kSpan = 4 * kHeld;
  static constexpr int kRuns = 2 * kBands * kColumns / (4 * kWidth);
  static constexpr int kAhead = Kernel::kFetchAhead < kRuns ? Kernel::kFetchAhead : kRuns;

  // Runs go down the thread's rows, which then share their weights. Four runs of f32 go together
  // along a row first: memory serves 256 adjacent bytes better than 64.
  static constexpr int kTogether = kWidth == 4 ? 4 : 1;

  struct Run {
    int band;
    int half;
    int first;  // among the thread's columns
    DEVICE constexpr Run(int run)
        : band(run / kTogether / 2 % kBands),
          half(run / kTogether % 2),
          first((run / (kTogether * 2 * kBands) * kTogether + run % kTogether) * kWidth) {}
    DEVICE Index row(const Corner& mine) const { return mine.row + 64 * band + 8 * half; }
    DEVICE Index column(const Corner& mine) const {
      return mine.column + first / kHeld * kSpan + first % kHeld;
    }
  };

  DEVICE bool has_column(Index column) const {
    return kernel.columns() % kColumns == 0 || column < kernel.columns();
  }

  // Loads and stores both use this row, so that they share the arithmetic that depends on it.
  DEVICE Index clamped_row(const Corner& mine, Run run) const {
    return min(run.row(mine), kernel.rows() - 1);
  }

  DEVICE auto fetch_run(const Corner& mine, Run run) const {
    const Index column = has_column(run.column(mine)) ? run.column(mine) : 0;
    return fetch(kernel, mine.matrix, clamped_row(mine, run), column);
  }

  // The epilogue's loads run kAhead runs ahead of their use, the first of them under the products.
  DEVICE void finish(Sums& sums, const Corner& mine, u32 last_step) {
    typename Kernel::Fetched fetched[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetched[i] = fetch_run(mine, i);
    wgmma_wait<0>();
    release(last_step);
#pragma unroll
    for (int band = 0; band < kBands; ++band) pin(sums[band]);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const Run run(i);
      Vector<float, kWidth> values;
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) {
        const int held = run.first + lane;
        values[lane] = sums[run.band][held / 2 * 4 + 2 * run.half + held % 2];
      }
      if (run.row(mine) < kernel.rows() && has_column(run.column(mine))) {
        kernel.finish(fetched[i % kAhead], mine.matrix, clamped_row(mine, run), run.column(mine),
                      values);
      }
      if (i + kAhead < kRuns) fetched[i % kAhead] = fetch_run(mine, i + kAhead);
    }
  }

  DEVICE void consume(int group) {
    constexpr bool kPingPong = Kernel::kPingPong;
    const int first_row = kPingPong ? 0 : group * kRows / 2;
    for (int turn = kPingPong ? group : 0; tile_of(turn) < tiles; turn += kPingPong ? 2 : 1) {
      Sums sums;
      const u32 first_step = static_cast<u32>(turn) * steps;

      if (kPingPong && turn > 0) named_barrier_wait(1 + group, 256);

      multiply(sums, first_step, first_row);
      if (kPingPong && tile_of(turn + 1) < tiles) named_barrier_arrive(2 - group, 256);
      Corner mine = corner_of(tile_of(turn));
      mine.row += first_row + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
      mine.column += threadIdx.x % 4 * kHeld;
      finish(sums, mine, first_step + steps - 1);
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
  wait_for_earlier_kernels();

  // The shuffle tells the compiler that the whole warp takes one branch.
  const int group = __shfl_sync(~0u, static_cast<int>(threadIdx.x / 128), 0);
  if (group == 2) {
    lower_registers<24>();
    if (threadIdx.x == 256) matmul.produce(left, right);
  } else {
    raise_registers<240>();
    matmul.consume(group);
  }
}
