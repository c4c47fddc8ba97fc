// Reductions in which a warp serves several rows: short ones, or ones that run across memory.
#pragma once

#include "base/rows.cuh"

// A team whose members are Apart threads apart. The threads between them have the next rows.
template <int Threads, int Apart>
struct InterleavedTeam {
  static constexpr int kThreads = Threads;
  void* slots;
  bool has_row;  // a team past the last row only takes part in merges
  int rank = has_row ? threadIdx.x / Apart % Threads : -1;

  template <int Width, class Index, class Visit>
  DEVICE void for_columns(Index columns, Visit visit) const {
    if (!has_row) return;
#pragma unroll 16
    for (Index column = rank * Width; column < columns; column += Threads * Width) visit(column);
  }

  template <int Width, int Columns, class Visit>
  DEVICE void for_columns(Visit visit) const {
    if (has_row) Team<Threads>{nullptr, rank}.template for_columns<Width, Columns>(visit);
  }

  // First within each warp, and then through a slot for each thread.
  template <class T, class Merge>
  DEVICE T merge(T value, Merge merge) {
    constexpr int kSpan = Threads * Apart;
    value = merge_lanes<(kSpan < 32 ? kSpan : 32), Apart>(value, merge);
    if constexpr (kSpan > 32) {
      constexpr int kStep = Apart < 32 ? 32 : Apart;
      T* const of_thread = static_cast<T*>(slots);
      of_thread[threadIdx.x] = value;
      __syncthreads();
      value = merge_tree<kSpan / kStep>(
          [&](int i) { return of_thread[i * kStep + threadIdx.x % Apart]; }, merge);
      __syncthreads();
    }
    return value;
  }
};

// With kAcross, neighbouring threads take neighbouring rows, since those are what lie side by side.
template <RowsKernel Kernel>
DEVICE void reduce_rows_interleaved(const Kernel& kernel, Task task = own_task()) {
  using Index = typename Kernel::Index;
  constexpr int kRowsPerBlock = Kernel::kThreads / Kernel::kTeam;
  const int own = Kernel::kAcross ? threadIdx.x % kRowsPerBlock : threadIdx.x / Kernel::kTeam;
  const Index row = static_cast<Index>(task.index) * kRowsPerBlock + own;
  InterleavedTeam<Kernel::kTeam, Kernel::kAcross ? kRowsPerBlock : 1> team{task.memory,
                                                                           row < kernel.rows()};
  kernel.process(team, min(row, kernel.rows() - 1));
}
