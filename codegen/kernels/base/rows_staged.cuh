// Reductions of many short rows, a thread a row. Neighbouring threads would then move single values
// that lie a row apart. So a block moves its rows as packets, and works on them in shared memory.
#pragma once

#include "base/rows.cuh"

// `each_staged(visit)` visits its pointers to the tensors that have kColumns values for each row.
template <class Kernel>
concept StagedRowsKernel = RowsKernel<Kernel> && requires {
  Kernel::kColumns + Kernel::kTileRows;
};

// The block copies `bytes`, which are Most at most.
template <int Threads, int Most>
DEVICE void copy_together(void* to, const void* from, int bytes) {
  constexpr int kSteps = ceil_div(Most, Threads * 16);
  const int packets = bytes / 16;
  Packet held[kSteps] = {};
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < kSteps; ++i, at += Threads) {
    if (at < packets) held[i] = static_cast<const Packet*>(from)[at];
  }
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < kSteps; ++i, at += Threads) {
    if (at < packets) static_cast<Packet*>(to)[at] = held[i];
  }
  if (const int at = packets * 16 + threadIdx.x; at < bytes)
    static_cast<char*>(to)[at] = static_cast<const char*>(from)[at];
}

template <StagedRowsKernel Kernel>
DEVICE void reduce_rows_staged(const Kernel& kernel, Task task = own_task()) {
  using Index = typename Kernel::Index;
  constexpr int kValues = Kernel::kTileRows * Kernel::kColumns;
  const Index first_row = static_cast<Index>(task.index) * Kernel::kTileRows;
  const Index first = first_row * Kernel::kColumns;
  const int rows = min(kernel.rows() - first_row, Index{Kernel::kTileRows});
  const int values = rows * Kernel::kColumns;
  // Calls visit(pointer, memory) for each staged tensor of a copy of the kernel, and gives that
  // copy.
  const auto each_tile = [&](auto visit) {
    Kernel copy = kernel;
    char* next = &task.shared<char>();
    copy.each_staged([&]<class T>(T*& pointer) {
      visit(pointer, next);
      next += kValues * sizeof(T);
    });
    return copy;
  };

  const Kernel staged = each_tile([&]<class T>(T*& pointer, char* memory) {
    if constexpr (kSameType<T, const T>)
      copy_together<Kernel::kThreads, kValues * sizeof(T)>(memory, pointer + first,
                                                           values * sizeof(T));
    pointer = reinterpret_cast<T*>(memory) - first;
  });
  __syncthreads();
  Team<1> team{};
#pragma unroll
  for (int i = 0, row = threadIdx.x; i < Kernel::kTileRows / Kernel::kThreads;
       ++i, row += Kernel::kThreads) {
    if (row < rows) staged.process(team, first_row + row);
  }
  __syncthreads();
  each_tile([&]<class T>(T* pointer, const char* memory) {
    if constexpr (!kSameType<T, const T>)
      copy_together<Kernel::kThreads, kValues * sizeof(T)>(pointer + first, memory,
                                                           values * sizeof(T));
  });
}
