// Ends a call that checks indices. If one was out of range, it makes the float outputs NaN, so that
// a caller who cannot wait for the flag, as in a CUDA graph, gets no plausible numbers.
#pragma once

#include "base/host.cuh"
#include "base/task.cuh"
#include "base/vector.cuh"

// The flag goes from 1 to 2, which the host still reports but which spoils no later call.
template <class Kernel>
DEVICE void poison_outputs(const Kernel& kernel, int* fault) {
  start_next_kernel();
  wait_for_earlier_kernels();
  if (!__syncthreads_or(threadIdx.x == 0 && *static_cast<volatile int*>(fault) == 1)) return;
  for (i64 element = threadIdx.x; element < kernel.elements(); element += Kernel::kThreads)
    kernel.fill(element);
  if (Kernel::kIsLast && threadIdx.x == 0) tell_host(fault, 2);
}
