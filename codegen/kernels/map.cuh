// Pointwise work: each thread takes kWidth adjacent elements.
#pragma once

#include "vector.cuh"

template <class Kernel>
DEVICE void map_elements(const Kernel& kernel) {
  using Index = typename Kernel::Index;
  start_next_kernel();
  wait_for_earlier_kernels();
  const Index thread = static_cast<Index>(blockIdx.x) * Kernel::kThreads + threadIdx.x;
  const Index first = thread * Kernel::kWidth;
  if (first + Kernel::kWidth <= kernel.elements()) {
    kernel.apply(first);
  } else if constexpr (Kernel::kHasTail) {
    for (Index element = first; element < kernel.elements(); ++element) kernel.apply_one(element);
  }
}
