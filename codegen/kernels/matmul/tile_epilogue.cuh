// Hands a thread's share of a tile of tensor-core sums to the epilogue.
//
// mma and wgmma leave a thread with two rows of each band, 8 apart, and with pairs of columns that
// are 8 apart. The templates permute ("deal") the right operand's columns on their way to shared
// memory, so that those pairs make runs of kWidth adjacent columns: wide loads and stores. Rows of
// odd length have no aligned runs. There a warp transposes its sums, so that it stores 32 adjacent
// ones at once, unless its threads have summarised the rows that they hold. Where columns cannot be
// permuted, as in a transposed operand, the threads of a quad exchange their pairs for runs of 8.
#pragma once

#include "base/epilogue.cuh"

// Tensor cores expect an operand's K values to be side by side. A transposed one has its rows so.
template <class Kernel>
constexpr bool kLeftIsTransposed = requires {
  Kernel::kTransposedLeft;
};

template <class Kernel>
constexpr bool kRightIsTransposed = requires {
  Kernel::kTransposedRight;
};

template <class Kernel>
constexpr bool kExchanges = requires {
  Kernel::kExchangesPairs;
};

template <class Index>
struct Corner {
  Index matrix;
  Index row;
  Index column;
};

// Tiles that run together share a piece of the larger operand, which is then read once.
template <int Rows, class Kernel, class Index>
DEVICE Corner<Index> corner_of(const Kernel& kernel, Index tile) {
  constexpr int kColumns = Kernel::kTileColumns;
  const Index down = ceil_div(kernel.rows(), Rows);
  const Index across = ceil_div(kernel.columns(), kColumns);
  const Index matrix = kernel.matrices() == 1 ? 0 : tile / (down * across);
  const Index within = tile - matrix * down * across;
  if (kernel.columns() > kernel.rows())
    return {matrix, within % down * Rows, within / down * kColumns};
  return {matrix, within / across * Rows, within % across * kColumns};
}

// A warp's Bands bands of 16 rows, each BandsApart rows below the last, and Columns wide.
template <class Kernel, int Bands, int BandsApart, int Columns>
struct TileEpilogue {
  using Index = typename Kernel::Index;
  using Sums = float[Bands][Columns / 2];
  static constexpr int kWidth = Kernel::kWidth;
  // A thread holds a run of kHeld in every kSpan columns.
  static constexpr int kHeld = kWidth == 1 ? 2 : kWidth;
  static constexpr int kSpan = 4 * kHeld;
  static constexpr int kRuns = 2 * Bands * Columns / (4 * kWidth);

  static constexpr bool kTurns = kWidth == 1 && Columns % 32 == 0 && !kSummarises<Kernel>;

  // Runs go down the thread's rows, which then share their weights. Four runs of f32 go together
  // along a row first: memory delivers 256 adjacent bytes better than 64.
  static constexpr int kTogether = kWidth == 4 && Columns % 64 == 0 ? 4 : 1;

  // Which of the operand's columns must be at this place among the tile's. The first pairs of a
  // warp's runs come first, then their second pairs, and so on.
  DEVICE static int dealt(int place) {
    constexpr int kRunsInRow = Columns / kHeld;
    const int pair = place % Columns / 2;
    return place / Columns * Columns + pair % kRunsInRow * kHeld + pair / kRunsInRow * 2 +
           place % 2;
  }

  struct Run {
    int band;
    int half;
    int first;  // among the thread's columns
    DEVICE constexpr Run(int run)
        : band(run / kTogether / 2 % Bands),
          half(run / kTogether % 2),
          first((run / (kTogether * 2 * Bands) * kTogether + run % kTogether) * kWidth) {}
  };

  const Kernel& kernel;
  const Corner<Index> warp;
  const int quad = threadIdx.x % 32 / 4;
  const Corner<Index> mine = {warp.matrix, warp.row + (kTurns ? 0 : quad),
                              warp.column + static_cast<int>(threadIdx.x % 4 * kHeld) +
                                  (kTurns ? quad / 2 * 8 + quad % 2 : 0)};

  DEVICE Index row(Run run) const {
    return mine.row + BandsApart * run.band + 8 * run.half + (kTurns ? run.first % 8 : 0);
  }
  DEVICE Index column(Run run) const {
    return mine.column +
           (kTurns ? run.first / 8 * 32 : run.first / kHeld * kSpan + run.first % kHeld);
  }
  DEVICE bool has_column(Run run) const {
    return kernel.columns() % Kernel::kTileColumns == 0 || column(run) < kernel.columns();
  }
  // Loads and stores both use this row, so that they share the arithmetic that depends on it.
  DEVICE Index clamped_row(Run run) const { return min(row(run), kernel.rows() - 1); }

  // Where a band's registers have the sum for this one of the thread's columns.
  DEVICE static constexpr int register_of(int half, int held) {
    if (kExchanges<Kernel>) return held / 2 * 4 + 2 * half + held % 2;
    return (held / kHeld + held % kHeld / 2 * (Columns / kSpan)) * 4 + 2 * half + held % 2;
  }

  DEVICE static Vector<float, kWidth> sums_of(const Sums& sums, Run run, int first) {
    Vector<float, kWidth> values;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane)
      values[lane] = sums[run.band][register_of(run.half, first + lane)];
    return values;
  }

  // Swaps `high` of the lanes that lack `bit` with `low` of those that have it.
  DEVICE static void swap_across(float& low, float& high, int bit) {
    const bool has_bit = threadIdx.x & bit;
    const float theirs = __shfl_xor_sync(~0u, has_bit ? low : high, bit);
    low = has_bit ? theirs : low;
    high = has_bit ? high : theirs;
  }

  // Transposes a thread's columns with its warp's lanes, a bit of both at a time: each eight
  // columns with the eight quads, or each four pairs with the four lanes of a quad.
  DEVICE static void turn(Sums& sums) {
#pragma unroll
    for (int bit = kTurns ? 1 : 2; bit < 8; bit *= 2) {
#pragma unroll
      for (int i = 0; i < kRuns * kWidth; ++i) {
        const Run run(i / kWidth);
        const int held = run.first + i % kWidth;
        if (held & bit) continue;
        swap_across(sums[run.band][register_of(run.half, held)],
                    sums[run.band][register_of(run.half, held + bit)], kTurns ? 4 * bit : bit / 2);
      }
    }
  }

  // What `summarise` gives for each of the thread's rows, if the kernel has it.
  DEVICE auto summarise_rows() const {
    if constexpr (kSummarises<Kernel>) {
      struct {
        Vector<float, Kernel::kRowValues> of[Bands][2];
      } rows;
#pragma unroll
      for (int i = 0; i < 2 * Bands; ++i) {
        Team<4> team{};
        const Run run(i * kTogether);
        kernel.summarise(team, clamped_row(run), rows.of[run.band][run.half]);
      }
      return rows;
    } else {
      return nullptr;
    }
  }

  // The epilogue takes a piece at a time: a run, or the runs that make a part of a row. A quad
  // holds a part as a team takes a row: kWidth columns each, in turn.
  static constexpr int kRunsInPiece = ceil_div(kPartOf<Kernel>, kSpan);
  static constexpr int kPieces = kRuns / kRunsInPiece;

  DEVICE static Run first_run(int piece) {
    if constexpr (!kReduces<Kernel>) return piece;
    Run run(piece % (2 * Bands) * kTogether);
    run.first = piece / (2 * Bands) * kRunsInPiece * kWidth;
    return run;
  }

  DEVICE auto fetch_piece(int piece) const {
    const Run run = first_run(piece);
    if constexpr (kReduces<Kernel>) {
      return fetch_part<4>(kernel, mine.matrix, row(run), warp.column + 4 * run.first);
    } else {
      return fetch(kernel, mine.matrix, clamped_row(run), has_column(run) ? column(run) : 0);
    }
  }

  // Loads run kFetchAhead pieces ahead of their use. The first can start before the products do.
  static constexpr int kAhead = Kernel::kFetchAhead < kPieces ? Kernel::kFetchAhead : kPieces;
  struct Ahead {
    typename Kernel::Fetched of[kAhead];
  };

  DEVICE Ahead fetch_ahead() const {
    Ahead ahead;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead.of[i] = fetch_piece(i);
    return ahead;
  }

  template <class Rows>
  DEVICE void finish(Sums& sums, const Rows& rows, Ahead ahead) const {
    if constexpr (kTurns || kExchanges<Kernel>) turn(sums);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const Run run = first_run(i);
      typename Kernel::Fetched& fetched = ahead.of[i % kAhead];
      Vector<float, kWidth> runs[kRunsInPiece];
#pragma unroll
      for (int j = 0; j < kRunsInPiece; ++j) runs[j] = sums_of(sums, run, run.first + j * kWidth);
      if constexpr (kSummarises<Kernel>) fetched.of_row = rows.of[run.band][run.half];
      if constexpr (kReduces<Kernel>) {
        static_assert(kWidth > 1 && Columns % Kernel::kPart == 0);
        reduce_part<4>(kernel, fetched, mine.matrix, row(run), warp.column + 4 * run.first, runs);
      } else if (row(run) < kernel.rows() && has_column(run)) {
        kernel.finish(fetched, mine.matrix, clamped_row(run), column(run), runs[0]);
      }
      if (i + kAhead < kPieces) fetched = fetch_piece(i + kAhead);
    }
  }
};
