// Multiplies matrices on Hopper's tensor cores, with wgmma and TMA.
//
// One block stays on each multiprocessor and walks the tiles. Two of its threads feed a ring of
// stages by TMA, and two warpgroups multiply. With kPingPong they take turns on different tiles, so
// that one's epilogue hides behind the other's products. Without it they share each tile.
//
// With kPairs, two blocks take tiles that lie one above the other. Each loads half of their right
// operand for both, which spares L2.
//
// A thin tile, for a decode step of up to 64 rows, has one warpgroup and half the shared memory. So
// the next matmul's blocks fit beside these, and load their weights while this one runs.
#pragma once

#include "base/tile.cuh"
#include "matmul/tile_epilogue.cuh"

template <class Kernel>
struct WgmmaMatmul {
  using Index = typename Kernel::Index;
  static constexpr int kRows = Kernel::kTileRows;
  static constexpr int kColumns = Kernel::kTileColumns;
  static constexpr int kWidth = Kernel::kWidth;
  static constexpr int kBlocks = Kernel::kPairs ? 2 : 1;               // that share a right operand
  static constexpr int kWarpgroups = Kernel::kThreads == 384 ? 2 : 1;  // that multiply
  static constexpr int kSharers = Kernel::kPingPong ? 1 : kWarpgroups;  // of a tile
  static constexpr int kBands = ceil_div(kRows / kSharers, 64);  // of 64 rows, in each of them
  static constexpr int kRowsTogether = kBlocks * kRows;
  using Epilogue = TileEpilogue<Kernel, kBands, 64, kColumns>;
  using Sums = typename Epilogue::Sums;
  static constexpr int kStagesInStep = 1;
  static constexpr bool kTransposedLeft = kLeftIsTransposed<Kernel>;
  static constexpr bool kTransposedRight = kRightIsTransposed<Kernel>;

  // wgmma takes 64 rows. A thinner tile leaves it to read on into `right`, and drops those results.
  static_assert(kRows + kColumns >= 64);
  struct Stage {
    Tile<kRows> left;
    Tile<kColumns> right;
  };
  using Ring = Pipeline<Stage, Kernel::kStages>;
  using Step = typename Ring::Step;

  const Kernel& kernel;
  Ring& ring = shared_memory<Ring>();
  const int rank = blockIdx.x % kBlocks;
  const Index tiles = kernel.matrices() * ceil_div(kernel.rows(), kRowsTogether) *
                      ceil_div(kernel.columns(), kColumns);
  const int steps = ceil_div(kernel.depth(), 64);

  DEVICE Index tile_of(int turn) const {
    return blockIdx.x / kBlocks + static_cast<Index>(turn) * (gridDim.x / kBlocks);
  }

  DEVICE Corner<Index> corner_at(int turn) const {
    Corner<Index> corner = corner_of<kRowsTogether>(kernel, tile_of(turn));
    corner.row += rank * kRows;
    return corner;
  }

  // Calls load(step, corner, k, part) for each stage, in order. A step along K has a stage for each
  // part of a value.
  template <int Parts, class Load>
  DEVICE Step feed(Load load) {
    Step step = 0;
    for (int turn = 0; tile_of(turn) < tiles; ++turn) {
      const Corner<Index> corner = corner_at(turn);
#pragma unroll 1
      for (int k = 0; k < 64 * steps; k += 64) {
#pragma unroll
        for (int part = 0; part < Parts; ++part, step.next()) load(step, corner, k, part);
      }
    }
    return step;
  }

  DEVICE void load_left(Step step, Corner<Index> corner, int k, const TensorMap& map) {
    const MatrixPlace at(kernel.left_inner(corner.matrix), kernel.left_outer(corner.matrix));
    Tile<kRows>& to = ring.stage(step).left;
    Barrier& full = ring.acquire(step, sizeof(to));
    if constexpr (kTransposedLeft) {
#pragma unroll
      for (int row = 0; row < kRows; row += 64)
        load_tile(to.rows[row], map, full, corner.row + row, at.inner, k, at.outer);
    } else {
      if constexpr (requires { kernel.left_shift(0); }) k += kernel.left_shift(corner.matrix);
      load_tile(&to, map, full, k, at.inner, corner.row, at.outer);
    }
  }

  // Each operand has a thread of its own, so weights fill the ring while the kernel ahead runs.
  template <int Parts>
  DEVICE void feed_left(const TensorMap* const (&maps)[Parts]) {
    wait_for_earlier_kernels();
    feed<Parts>([&](Step step, Corner<Index> corner, int k, int part) {
      load_left(step, corner, k, *maps[part]);
    });
  }

  // Loads a box of the right operand into a stage, from `row` on. A pair's blocks both get it.
  template <class... At>
  DEVICE void load_right(Step step, int row, const TensorMap& map, At... at) {
    void* to = ring.stage(step).right.rows[row];
    if constexpr (Kernel::kPairs) {
      load_tile_for_pair(to, map, ring.full[step.slot], at...);
    } else {
      load_tile(to, map, ring.full[step.slot], at...);
    }
  }

  // A stack of matrices, such as those of Q, K and V, has a map for each. This gives the one that
  // holds a column, and then counts the column within it.
  template <int Maps>
  DEVICE const TensorMap& find_map(const TensorMap* const (&maps)[Maps], Index& column) const {
    const TensorMap* found = maps[0];
    if constexpr (Maps > 1) {
#pragma unroll
      for (int i = 1; i < Maps; ++i) found = kernel.map_of(column) == i ? maps[i] : found;
      column -= kernel.first_in_map(column);
    }
    return *found;
  }

  template <int Parts, int Maps>
  DEVICE void feed_right(const TensorMap* const (&maps)[Maps]) {
    if (!Kernel::kRightIsWeight) wait_for_earlier_kernels();
    Step step = feed<Parts>([&](Step step, Corner<Index> corner, int k, int part) {
      const TensorMap* chosen = maps[part];
      if constexpr (Parts == 1) chosen = &find_map(maps, corner.column);
      const TensorMap& map = *chosen;
      ring.acquire(step, sizeof(Tile<kColumns>));
      if constexpr (kWidth > 2 && !kExchanges<Kernel>) {
        // Deals the columns out, as tile_epilogue.cuh describes: a box is one pair of every run.
#pragma unroll
        for (int i = 0; i < kWidth / kBlocks; i += 2) {
          const int first = rank * kWidth / 2 + i;
          load_right(step, first * (kColumns / kWidth), map, k, first, corner.column / kWidth);
        }
      } else {
        const MatrixPlace at(kernel.right_inner(corner.matrix), kernel.right_outer(corner.matrix));
        const int own = rank * (kTransposedRight ? 64 : kColumns) / 2;
        if constexpr (kTransposedRight) {
#pragma unroll
          for (int row = 0; row < kColumns; row += 64)
            load_right(step, row + own, map, corner.column + row, at.inner, k + own, at.outer);
        } else {
          if constexpr (requires { kernel.right_shift(0); }) k += kernel.right_shift(corner.matrix);
          load_right(step, own, map, k, at.inner, corner.column + own, at.outer);
        }
      }
    });
    // The other block's last releases must find this one still there.
    for (int i = 0; Kernel::kPairs && i < Kernel::kStages; ++i, step.next()) ring.await_empty(step);
  }

  DEVICE void release(Step step) {
    if constexpr (Kernel::kPairs) {
      if (threadIdx.x % 64 == 0) barrier_arrive_in(ring.empty[step.slot], threadIdx.x / 64 % 2);
    } else {
      if (threadIdx.x % 128 == 0) ring.release(step);
    }
  }

  // Starts multiplying the left operand of one stage by the right operand of another.
  DEVICE void start_products(Sums& sums, Step left, Step right, int first_row, bool accumulate) {
    const Stage& first = ring.stages[0];
#pragma unroll
    for (int k = 0; k < 64; k += 16) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        wgmma<kTransposedLeft, kTransposedRight>(
            sums[band],
            first.left.template operand<kTransposedLeft>(first_row + 64 * band, k,
                                                         left.slot * sizeof(Stage)),
            first.right.template operand<kTransposedRight>(0, k, right.slot * sizeof(Stage)),
            accumulate || k > 0, typename Kernel::Operand{});
      }
    }
  }

  // Gives the last step, whose products are still in flight.
  DEVICE Step multiply(Sums& sums, Step step, int first_row) {
    Step last = step;
#pragma unroll 2
    for (int i = 0; i < steps; ++i, step.next()) {
      ring.wait(step);
      wgmma_fence();
      start_products(sums, step, step, first_row, i > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (i > 0) release(last);
      last = step;
    }
    return last;
  }

  // `self` is this, or a variant with a `multiply` of its own.
  template <class Self>
  DEVICE void consume(Self& self, int group) {
    constexpr bool kPingPong = Kernel::kPingPong;
    const int first_row = kPingPong ? 0 : group * kRows / 2;
    for (int turn = kPingPong ? group : 0; tile_of(turn) < tiles; turn += kPingPong ? 2 : 1) {
      Corner<Index> of_warp = corner_at(turn);
      const int own_rows = threadIdx.x % 128 / 32 * 16;
      of_warp.row += first_row + own_rows;
      const Epilogue epilogue{kernel, of_warp};
      const auto rows = epilogue.summarise_rows();
      const auto ahead = epilogue.fetch_ahead();

      Sums sums;
      if (kPingPong && turn > 0) named_barrier_wait(1 + group, 256);
      const Step last =
          self.multiply(sums, static_cast<u32>(turn) * steps * Self::kStagesInStep, first_row);
      if (kPingPong && tile_of(turn + 1) < tiles) named_barrier_arrive(2 - group, 256);
      wgmma_wait<0>();
      release(last);
#pragma unroll
      for (int band = 0; band < kBands; ++band) pin(sums[band]);
      if (kRows >= 64 || own_rows < kRows) epilogue.finish(sums, rows, ahead);
    }
  }
};

// Operands are read through tensor maps, in which each matrix has a MatrixPlace. A right operand
// whose columns are dealt out is one matrix, and needs none. The parts of a K that they do not
// divide have a `shift` along it.
template <class Kernel>
concept WgmmaMatmulKernel = MatmulKernel<Kernel> && requires(const Kernel kernel) {
  Kernel::kTileRows + Kernel::kTileColumns + Kernel::kStages;
  Kernel::kPingPong || Kernel::kPairs || Kernel::kRightIsWeight;
  kernel.left_inner(0) + kernel.left_outer(0);
};

// Two warps feed the ring, and the others multiply.
template <template <class> class Matmul, class Kernel, int Parts, int Maps>
DEVICE void take_roles(Matmul<Kernel>& matmul, const TensorMap* const (&left)[Parts],
                       const TensorMap* const (&right)[Maps]) {
  static_assert(sizeof(matmul.ring) <= Kernel::kSharedBytes);
  constexpr int kFeeder = 4 * WgmmaMatmul<Kernel>::kWarpgroups;  // the first of two warps
  constexpr bool kIsThin = kFeeder == 4;
  start_next_kernel();
  const int warp = own_warp();
  if (warp == 0 && elect_one()) matmul.ring.init(2, matmul.kSharers * matmul.kBlocks);
  if (warp == 1 && elect_one()) {
#pragma unroll
    for (int i = 0; i < Maps; ++i) {
      prefetch_map(*right[i]);
      if (i < Parts) prefetch_map(*left[i]);
    }
  }
  Kernel::kPairs ? sync_pair() : __syncthreads();

  if (warp >= kFeeder) {
    if constexpr (!kIsThin) lower_registers<24>();
    if (warp == kFeeder && elect_one()) matmul.feed_left(left);
    if (warp == kFeeder + 1 && elect_one()) matmul.template feed_right<Parts>(right);
  } else {
    if constexpr (!kIsThin) raise_registers<240>();
    wait_for_earlier_kernels();
    matmul.consume(matmul, warp / 4);
  }
}

template <WgmmaMatmulKernel Kernel, class... Maps>
DEVICE void matmul_wgmma(const Kernel& kernel, const TensorMap& left, const Maps&... right) {
  WgmmaMatmul<Kernel> matmul{kernel};
  take_roles(matmul, {&left}, {&right...});
}
