// Does the pointwise work and the epilogue of attention's backward pass on tensor cores, for both
// templates. Read backward.cuh first.
#pragma once

#include "attention/backward.cuh"
#include "attention/query_band.cuh"
#include "base/padded_tile.cuh"

// The rows of one head that a block owns, and the tiles of others that they are paired with.
template <class Kernel>
struct BackwardTile : BackwardHead<Kernel> {
  using Index = typename Kernel::Index;
  Index first_row;
  KeyRange walked;
  int steps;
  bool has_padding = false;  // among the pairs that it walks

  DEVICE explicit BackwardTile(const Kernel& kernel) : BackwardHead<Kernel>{kernel} {
    const HeadAndTurn own(kernel.matrices(), this->tiles(kernel), kernel.heads_together());
    this->matrix = own.head;
    first_row = this->first_row_in(kernel, own.turn);
    const auto mask = mask_of_rows(0, Kernel::kTileRows);
    walked = {mask.of_first.begin, mask.of_last.end};
    if constexpr (kHasPadding<Kernel> && Kernel::kRowsAreKeys) {
      const KeyRange all = clipped<Index>(first_row, first_row + Kernel::kTileRows, kernel.keys());
      KeyRange kept = all;
      has_padding = trim_padding(kernel, this->matrix, kept) != all.begin || kept.end != all.end;
      if (kept.begin == kept.end) walked = {};
    } else if constexpr (kHasPadding<Kernel>) {
      const int unpadded = trim_padding(kernel, this->matrix, walked);
      has_padding = unpadded != walked.begin;
    }
    steps = ceil_div(walked.end - walked.begin, Kernel::kTileOthers);
  }

  DEVICE MaskOfRows<Kernel::kTileOthers> mask_of_rows(int first, int count) const {
    return {this->others_of(first_row + first), this->others_of(first_row + first + count - 1)};
  }
  DEVICE int first_other(int step) const { return walked.begin + step * Kernel::kTileOthers; }
  DEVICE bool is_unpadded(int first) const {
    return !kHasPadding<Kernel> || (!has_padding && first + Kernel::kTileOthers <= walked.end);
  }
};

// The log-sum-exp and the delta of a thread's queries. If those are its rows, it holds them.
template <class Kernel, bool RowsAreKeys = Kernel::kRowsAreKeys>
struct QueryStatistics {
  struct Staged {};
  Vector<float, 2> of_row[2];

  template <class Index>
  DEVICE QueryStatistics(const BackwardTile<Kernel>& tile, Index row, Staged*)
      : of_row{tile.statistics_of(row), tile.statistics_of(row + 8)} {}
  DEVICE void advance(const BackwardTile<Kernel>&, int) {}
  DEVICE Vector<float, 2> of_pair(int which, int pair) const {
    return {of_row[pair % 2][which], of_row[pair % 2][which]};
  }
};

// Otherwise they change with each step. A warp loads them a step ahead, and deals them out through
// shared memory.
template <class Kernel>
struct QueryStatistics<Kernel, true> {
  static constexpr int kOthers = Kernel::kTileOthers;
  struct Staged {
    alignas(8) float values[2][kOthers];
  };
  Staged& staged;
  Vector<float, 2> next[ceil_div(kOthers, 32)];

  template <class Index>
  DEVICE QueryStatistics(const BackwardTile<Kernel>& tile, Index, Staged* own) : staged(*own) {
    if (tile.steps > 0) fetch(tile, 0);
  }

  DEVICE void fetch(const BackwardTile<Kernel>& tile, int step) {
#pragma unroll
    for (int i = 0; i < kOthers; i += 32)
      next[i / 32] = tile.statistics_of(tile.first_other(step) + i + threadIdx.x % 32);
  }

  DEVICE void advance(const BackwardTile<Kernel>& tile, int step) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOthers; i += 32) {
      const int other = i + threadIdx.x % 32;
      if (kOthers < 32 && other >= kOthers) break;
      staged.values[0][other] = next[i / 32][0];
      staged.values[1][other] = next[i / 32][1];
    }
    __syncwarp();
    fetch(tile, step + 1);
  }

  DEVICE Vector<float, 2> of_pair(int which, int pair) const {
    return load<2>(&staged.values[which][pair / 2 * 8 + threadIdx.x % 4 * 2]);
  }
};

// Sixteen rows in one warp's registers, laid out as those of a QueryBand.
template <class Kernel, class Part, int Parts = 1>
struct BackwardBand {
  using Index = typename Kernel::Index;
  using Statistics = QueryStatistics<Kernel>;
  static constexpr int kOthers = Kernel::kTileOthers;
  using Pairs = float[kOthers / 2];
  using Packed = Fragment<Part, Parts>[kOthers / 16];  // the left operand of the next product

  const BackwardTile<Kernel>& tile;
  const Index first_row;  // of this thread's two, which are 8 apart
  Statistics statistics;
  float of_rows[ceil_div(Kernel::depth(), 64)][32] = {};
  float of_values[ceil_div(Kernel::columns(), 64)][32] = {};

  // `after` is where the warps' statistics may start in shared memory.
  DEVICE BackwardBand(const BackwardTile<Kernel>& tile, int warp, void* after)
      : tile(tile),
        first_row(tile.first_row + 16 * warp + threadIdx.x % 32 / 4),
        statistics(tile, first_row, static_cast<typename Statistics::Staged*>(after) + warp) {}

  // Packs each pair's weight, and leaves that times its slope in the place of its product. Only
  // tiles on the edge of the mask, or with padding, pay for it.
  template <bool OnEdge>
  DEVICE void weigh(Pairs& products, Packed& weights, int first_other) const {
#pragma unroll
    for (int pair = 0; pair < kOthers / 4; ++pair) {
      const Index row = min(first_row + pair % 2 * 8, tile.rows() - 1);
      const KeyRange kept = tile.others_of(row);
      const Vector<float, 2> log_sums = statistics.of_pair(0, pair);
      Vector<float, 2> both;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int other = first_other + pair / 2 * 8 + threadIdx.x % 4 * 2 + i;
        float& product = products[2 * pair + i];
        if (OnEdge && (!kept.holds(other) ||
                       is_padding(tile.kernel, tile.matrix, Kernel::kRowsAreKeys ? row : other))) {
          both[i] = product = 0;
        } else {
          both[i] = tile.weight_of(row, other, product, log_sums[i]);
          product = both[i] * tile.slope_of(row, other, product);
        }
      }
      weights[pair / 4].set_pair(pair % 4, both[0], both[1]);
    }
  }

  DEVICE void weigh(Pairs& products, Packed& weights, int first_other,
                    const MaskOfRows<kOthers>& mask) const {
    if (mask.keeps_all(first_other) && tile.is_unpadded(first_other)) {
      weigh<false>(products, weights, first_other);
    } else {
      weigh<true>(products, weights, first_other);
    }
  }

  // From what `weigh` has left, and the products of incoming gradients and values.
  DEVICE void differentiate(const Pairs& weighed, const Pairs& of_weights,
                            Packed& of_scores) const {
#pragma unroll
    for (int pair = 0; pair < kOthers / 4; ++pair) {
      const Vector<float, 2> deltas = statistics.of_pair(1, pair);
      of_scores[pair / 4].set_pair(pair % 4, weighed[2 * pair] * (of_weights[2 * pair] - deltas[0]),
                                   weighed[2 * pair + 1] * (of_weights[2 * pair + 1] - deltas[1]));
    }
  }

  template <int Columns, int Count>
  DEVICE void finish(const float (&sums)[Count][32], int first_column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int first = 0; first < Columns; first += 16) {
        const RunOfFour run(&sums[first / 64][first % 64 / 2 + 2 * half], 1);
        const Index row = first_row + 8 * half;
        const Index column = first + run.column;
        if (row < tile.rows() && column < Columns)
          fetch_and_finish(tile.kernel, tile.matrix, row, first_column + column, run.values);
      }
    }
  }

  DEVICE void finish() const {
    if (Kernel::kThroughScores) finish<Kernel::depth()>(of_rows, 0);
    if (Kernel::kForValues)
      finish<Kernel::columns()>(of_values, BackwardHead<Kernel>::kFirstValueColumn);
  }
};
