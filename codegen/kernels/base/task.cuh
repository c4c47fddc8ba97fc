// One block's part of a kernel. A launch has a block for each task, and in the persistent kernel
// the blocks take them in turn.
#pragma once

#include "base/ptx.cuh"

struct Task {
  u32 index;
  void* memory;

  // The shared memory that the task may use.
  template <class T>
  DEVICE T& shared() const {
    return *static_cast<T*>(memory);
  }
};

// Begins a launch that has nothing to do until the kernels ahead of it end.
DEVICE Task own_task() {
  start_next_kernel();
  wait_for_earlier_kernels();
  return {blockIdx.x, &shared_memory<char>()};
}

// The shuffle tells the compiler that the whole warp takes one branch on this.
DEVICE int own_warp() { return __shfl_sync(~0u, static_cast<int>(threadIdx.x / 32), 0); }

// Whether this block is the last of `blocks` to come here. What the others wrote is then visible.
DEVICE bool is_last_block(int* ticket, int blocks) {
  __syncthreads();
  const bool is_last = threadIdx.x == 0 && take_ticket(ticket) == blocks - 1;
  if (is_last) *ticket = 0;
  return __syncthreads_or(is_last);
}

// As __syncthreads, among the block's first threads. The persistent kernel has further warps, which
// take no part.
template <int Threads>
DEVICE void sync_threads() {
  named_barrier_wait(1, Threads);
}
