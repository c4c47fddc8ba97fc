// Implements the persistent kernel's grid barrier, after which each block sees what all blocks
// wrote to ordinary memory before it.
//
// Its fences take microseconds while weights stream. So a dedicated barrier warp runs them, and the
// worker warps can run other stages between arrive() and wait().
#pragma once

#include "persistent/exchange.cuh"

template <int Workers>
struct GridBarrier {
  static constexpr int kArrived = 2;  // named barriers, between the workers and the barrier warp
  static constexpr int kPassed = 3;

  DEVICE static void arrive() { named_barrier_arrive(kArrived, Workers + 32); }
  DEVICE static void wait() { named_barrier_wait(kPassed, Workers + 32); }

  // The barrier warp's part. `arrivals` has a word for each block.
  DEVICE static void run_fences(Exchanged<int> arrivals) {
    named_barrier_wait(kArrived, Workers + 32);
    fence_grid();
    const u32 lane = threadIdx.x % 32;
    if (lane == 0) store(arrivals + blockIdx.x, 1);
    for (u32 other = lane; other < gridDim.x; other += 32) load<1>(arrivals + other);
    fence_grid();
    named_barrier_arrive(kPassed, Workers + 32);
  }
};
