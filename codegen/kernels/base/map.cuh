// Pointwise work: each thread takes kWidth adjacent elements.
#pragma once

#include "base/task.cuh"
#include "base/vector.cuh"

// `apply` computes and stores kWidth elements. With kHasTail, `apply_one` does each of the rest.
template <class Kernel>
concept MapKernel = requires(const Kernel kernel) {
  Kernel::kWidth;
  Kernel::kHasTail;
  kernel.elements();
  kernel.apply(0);
};

template <MapKernel Kernel>
DEVICE void map_elements(const Kernel& kernel, Task task = own_task()) {
  using Index = typename Kernel::Index;
  const Index thread = static_cast<Index>(task.index) * Kernel::kThreads + threadIdx.x;
  const Index first = thread * Kernel::kWidth;
  if (first + Kernel::kWidth <= kernel.elements()) {
    kernel.apply(first);
  } else if constexpr (Kernel::kHasTail) {
    for (Index element = first; element < kernel.elements(); ++element) kernel.apply_one(element);
  }
}
