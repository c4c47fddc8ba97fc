// Pointwise work that reads down columns and writes along rows. A block takes a tile through shared
// memory, so that both its loads and its stores are of neighbouring addresses.
#pragma once

#include "base/epilogue.cuh"

// `read(row, column)` gives a value for each of kReadWidth rows. The epilogue does all the rest.
template <class Kernel>
concept TransposeKernel = HasEpilogue<Kernel> && requires(const Kernel kernel) {
  typename Kernel::Value;
  Kernel::kTileRows + Kernel::kTileColumns + Kernel::kReadWidth;
  kernel.rows() + kernel.columns();
  kernel.read(0, 0);
};

template <TransposeKernel Kernel>
DEVICE void transpose_tiles(const Kernel& kernel, Task task = own_task()) {
  using Index = typename Kernel::Index;
  using Value = typename Kernel::Value;
  constexpr int kRows = Kernel::kTileRows;
  constexpr int kColumns = Kernel::kTileColumns;
  constexpr int kReads = kRows * kColumns / Kernel::kReadWidth / Kernel::kThreads;
  constexpr int kWrites = kRows * kColumns / Kernel::kWidth / Kernel::kThreads;
  // The further column spreads a column's values over the banks.
  auto& tile = task.shared<Value[kRows][kColumns + 1]>();
  static_assert(sizeof(tile) <= Kernel::kSharedBytes);
  const Index block = task.index;
  const Index across = ceil_div(kernel.columns(), kColumns);
  const Index first_row = block / across * kRows;
  const Index first_column = block % across * kColumns;
  const auto is_inside = [&](int row, int column) {
    return first_row + row < kernel.rows() && first_column + column < kernel.columns();
  };

  // All of a thread's loads start before it waits for the first.
  const auto place_of = [](int i) {
    return (i * Kernel::kThreads + threadIdx.x) * Kernel::kReadWidth;
  };
  Vector<Value, Kernel::kReadWidth> read[kReads] = {};
#pragma unroll
  for (int i = 0; i < kReads; ++i) {
    const int row = place_of(i) % kRows;
    const int column = place_of(i) / kRows;
    if (is_inside(row, column)) read[i] = kernel.read(first_row + row, first_column + column);
  }
  const auto written_at = [](int i) {
    return (i * Kernel::kThreads + threadIdx.x) * Kernel::kWidth;
  };
  constexpr bool kFetchesAhead = kWrites <= 4;
  typename Kernel::Fetched ahead[kFetchesAhead ? kWrites : 1] = {};
#pragma unroll
  for (int i = 0; kFetchesAhead && i < kWrites; ++i) {
    const int row = written_at(i) / kColumns;
    const int column = written_at(i) % kColumns;
    if (is_inside(row, column))
      ahead[i] = fetch(kernel, Index{0}, first_row + row, first_column + column);
  }
#pragma unroll
  for (int i = 0; i < kReads; ++i) {
#pragma unroll
    for (int lane = 0; lane < Kernel::kReadWidth; ++lane)
      tile[place_of(i) % kRows + lane][place_of(i) / kRows] = read[i][lane];
  }
  __syncthreads();

#pragma unroll 4
  for (int i = 0; i < kWrites; ++i) {
    const int row = written_at(i) / kColumns;
    const int column = written_at(i) % kColumns;
    Vector<Value, Kernel::kWidth> run;
#pragma unroll
    for (int lane = 0; lane < Kernel::kWidth; ++lane) run[lane] = tile[row][column + lane];
    if (!is_inside(row, column)) continue;
    kernel.finish(
        kFetchesAhead ? ahead[i] : fetch(kernel, Index{0}, first_row + row, first_column + column),
        Index{0}, first_row + row, first_column + column, run);
  }
}
