// Hands a thread's share of a tile of tensor-core sums to the epilogue.
//
// mma and wgmma leave a thread with two rows of each band, 8 apart, and with pairs of columns that
// are 8 apart. The templates deal the right operand's columns out on their way to shared memory, so
// that those pairs make runs of kWidth adjacent columns: wide loads and stores.
#pragma once

#include "epilogue.cuh"

template <class Index>
struct Corner {
  Index matrix;
  Index row;
  Index column;
};

// Tiles that run together share a piece of the larger operand, which is then read once.
template <class Kernel, class Index>
DEVICE Corner<Index> corner_of(const Kernel& kernel, Index tile) {
  constexpr int kRows = Kernel::kTileRows;
  constexpr int kColumns = Kernel::kTileColumns;
  const Index down = ceil_div(kernel.rows(), kRows);
  const Index across = ceil_div(kernel.columns(), kColumns);
  const Index matrix = kernel.matrices() == 1 ? 0 : tile / (down * across);
  const Index within = tile - matrix * down * across;
  if (kernel.columns() > kernel.rows())
    return {matrix, within % down * kRows, within / down * kColumns};
  return {matrix, within / across * kRows, within % across * kColumns};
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

  // Runs go down the thread's rows, which then share their weights. Four runs of f32 go together
  // along a row first: memory serves 256 adjacent bytes better than 64.
  static constexpr int kTogether = kWidth == 4 && Columns % 64 == 0 ? 4 : 1;

  // Which of the operand's columns must be at this place among the tile's.
  DEVICE static int dealt(int place) {
    return place / kSpan * kSpan + place % 8 / 2 * kHeld + place % kSpan / 8 * 2 + place % 2;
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
  const Index first_column;  // of the warp
  const Corner<Index> mine;

  DEVICE TileEpilogue(const Kernel& kernel, const Corner<Index>& of_warp)
      : kernel(kernel),
        first_column(of_warp.column),
        mine{of_warp.matrix, of_warp.row + static_cast<int>(threadIdx.x % 32 / 4),
             of_warp.column + static_cast<int>(threadIdx.x % 4 * kHeld)} {}

  DEVICE Index row(Run run) const { return mine.row + BandsApart * run.band + 8 * run.half; }
  DEVICE Index column(Run run) const {
    return mine.column + run.first / kHeld * kSpan + run.first % kHeld;
  }
  DEVICE bool has_column(Run run) const {
    return kernel.columns() % Kernel::kTileColumns == 0 || column(run) < kernel.columns();
  }
  // Loads and stores both use this row, so that they share the arithmetic that depends on it.
  DEVICE Index clamped_row(Run run) const { return min(row(run), kernel.rows() - 1); }

  DEVICE auto fetch_run(Run run) const {
    return fetch(kernel, mine.matrix, clamped_row(run), has_column(run) ? column(run) : 0);
  }

  // What `summarise` gives for each of the thread's rows, if the kernel has it.
  DEVICE auto summarise_rows() const {
    if constexpr (kSummarises<Kernel>) {
      struct {
        Vector<float, Kernel::kRowValues> of[Bands][2];
      } rows;
#pragma unroll
      for (int i = 0; i < 2 * Bands; ++i) {
        Team<4> quad{};
        const Run run(i * kTogether);
        kernel.summarise(quad, clamped_row(run), rows.of[run.band][run.half]);
      }
      return rows;
    } else {
      return nullptr;
    }
  }

  template <class Rows, class Await>
  DEVICE void finish(Sums& sums, const Rows& rows, Await await_sums) const {
    if constexpr (kReduces<Kernel>) {
      await_sums();
      reduce_parts(sums);
    } else {
      finish_runs(sums, rows, await_sums);
    }
  }

  DEVICE static Vector<float, kWidth> sums_of(const Sums& sums, Run run, int first) {
    Vector<float, kWidth> values;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      const int held = first + lane;
      values[lane] = sums[run.band][held / 2 * 4 + 2 * run.half + held % 2];
    }
    return values;
  }

  // A quad holds a part as a team takes a row: kWidth columns each, in turn.
  DEVICE void reduce_parts(const Sums& sums) const {
    constexpr int kSteps = Kernel::kPart / kSpan;
    static_assert(kWidth > 1 && Columns % Kernel::kPart == 0);
#pragma unroll
    for (int i = 0; i < Columns / Kernel::kPart * 2 * Bands; ++i) {
      const int part = i / (2 * Bands);
      const Run run(i % (2 * Bands) * kTogether);
      Vector<float, kWidth> runs[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        runs[step] = sums_of(sums, run, (part * kSteps + step) * kWidth);
      reduce_part<4>(kernel, mine.matrix, row(run), first_column + part * Kernel::kPart, runs);
    }
  }

  // The loads run kAhead runs ahead of their use, the first of them before `await_sums`.
  template <class Rows, class Await>
  DEVICE void finish_runs(Sums& sums, const Rows& rows, Await await_sums) const {
    constexpr int kAhead = Kernel::kFetchAhead < kRuns ? Kernel::kFetchAhead : kRuns;
    typename Kernel::Fetched fetched[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetched[i] = fetch_run(i);
    await_sums();
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const Run run(i);
      const Vector<float, kWidth> values = sums_of(sums, run, run.first);
      if constexpr (kSummarises<Kernel>) fetched[i % kAhead].of_row = rows.of[run.band][run.half];
      if (row(run) < kernel.rows() && has_column(run))
        kernel.finish(fetched[i % kAhead], mine.matrix, clamped_row(run), column(run), values);
      if (i + kAhead < kRuns) fetched[i % kAhead] = fetch_run(i + kAhead);
    }
  }
};
