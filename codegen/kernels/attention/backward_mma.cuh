// Computes attention's backward pass with mma.sync (sm_80 and later), in 16 bits or in f32 split
// into three parts. Each warp owns 16 rows. While the block works on one tile of the others, the
// next is on its way.
#pragma once

#include "attention/backward_band.cuh"

template <class Kernel>
struct MmaBackward {
  using Band = BackwardBand<Kernel, typename Kernel::Part, Kernel::kParts>;
  static constexpr int kOthers = Kernel::kTileOthers;

  template <int Rows, int Columns>
  using Padded =
      PaddedTile<typename Kernel::Operand, Rows, Columns, typename Kernel::Part, Kernel::kParts>;

  template <int Rows>
  struct Side {
    Padded<Rows, Kernel::depth()> factors;
    Padded<Rows, Kernel::columns()> carried;

    template <class Operands, class Index>
    DEVICE void start_fill(const Operands& from, Index first, Index end, bool with_carried) {
      const auto has_row = [&](int row) { return row < end - first; };
      factors.template start_fill<Kernel::kThreads>(
          [&](int row) { return from.factors(first + row); }, has_row, Kernel::depth());
      if (!with_carried) return;
      carried.template start_fill<Kernel::kThreads>(
          [&](int row) { return from.carried(first + row); }, has_row, Kernel::columns());
    }
  };
  struct Shared {
    Side<Kernel::kTileRows> own;
    Side<kOthers> stages[2];
  };

  template <int Columns, class Own, class Others>
  DEVICE static void multiply(typename Band::Pairs& products, const Own& own, int first_row,
                              const Others& others) {
#pragma unroll
    for (int k = 0; k < Columns; k += 16) {
      const auto rows = own.left(first_row, k);
#pragma unroll
      for (int other = 0; other < kOthers; other += 16)
        add_product(&products[other / 2], rows, others.right_transposed(other, k));
    }
  }

  template <int Columns, class Sums, class Others>
  DEVICE static void accumulate(Sums& sums, const typename Band::Packed& pairs,
                                const Others& others) {
#pragma unroll
    for (int column = 0; column < Columns; column += 16) {
#pragma unroll
      for (int other = 0; other < kOthers; other += 16) {
        add_product(&sums[column / 64][column % 64 / 2], pairs[other / 16],
                    others.right(other, column));
      }
    }
  }
};

template <BackwardKernel Kernel, class T>
DEVICE void attention_backward_mma(const Kernel& kernel, const T* queries, const T* keys,
                                   const T* incoming, const T* values) {
  using Index = typename Kernel::Index;
  using Warp = MmaBackward<Kernel>;
  using Band = typename Warp::Band;
  constexpr int kDepth = Kernel::depth();
  constexpr int kColumns = Kernel::columns();
  static_assert(sizeof(typename Warp::Shared) <= Kernel::kSharedBytes);
  auto& shared = shared_memory<typename Warp::Shared>();
  start_next_kernel();
  wait_for_earlier_kernels();

  const BackwardTile<Kernel> tile(kernel);
  const auto own = tile.template side<Kernel::kRowsAreKeys>(queries, keys, incoming, values);
  const auto others = tile.template side<!Kernel::kRowsAreKeys>(queries, keys, incoming, values);
  const auto load_step = [&](int step) {
    if (step >= tile.steps) return;
    shared.stages[step % 2].start_fill(others, Index{tile.first_other(step)},
                                       Index{tile.walked.end}, true);
    copy_commit();
  };
  if (tile.steps > 0)
    shared.own.start_fill(own, tile.first_row, tile.rows(), Kernel::kThroughScores);
  load_step(0);

  const int first_row = 16 * own_warp();
  const auto mask = tile.mask_of_rows(first_row, 16);
  Band band(tile, own_warp(), &shared + 1);
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    // Past this barrier the step's tiles are there, and no warp still reads the other stage.
    copy_wait<0>();
    __syncthreads();
    load_step(step + 1);
    band.statistics.advance(tile, step);
    if (!mask.keeps_some(tile.first_other(step))) continue;
    const auto& stage = shared.stages[step % 2];
    typename Band::Pairs products = {};
    typename Band::Packed packed;
    Warp::template multiply<kDepth>(products, shared.own.factors, first_row, stage.factors);
    band.weigh(products, packed, tile.first_other(step), mask);
    if (Kernel::kForValues)
      Warp::template accumulate<kColumns>(band.of_values, packed, stage.carried);
    if (!Kernel::kThroughScores) continue;
    typename Band::Pairs of_weights = {};
    Warp::template multiply<kColumns>(of_weights, shared.own.carried, first_row, stage.carried);
    band.differentiate(products, of_weights, packed);
    Warp::template accumulate<kDepth>(band.of_rows, packed, stage.factors);
  }
  band.finish();
}
