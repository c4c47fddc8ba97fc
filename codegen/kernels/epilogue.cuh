// The one interface through which every matmul and attention template hands over its sums.
//
// A kernel's `finish` takes the sums of kWidth adjacent columns and does all the pointwise work
// and the stores. Its loads are apart from it, so that a template can start them early. Those of
// `fetch_settled` read weights and the program's inputs, and need not even wait for the kernel
// ahead. Those of `fetch_fresh` come after them, and read what earlier kernels wrote.
#pragma once

#include "vector.cuh"

template <class Kernel, class Index>
DEVICE typename Kernel::Fetched fetch(const Kernel& kernel, Index matrix, Index row, Index column) {
  typename Kernel::Fetched fetched;
  kernel.fetch_settled(fetched, matrix, row, column);
  kernel.fetch_fresh(fetched, matrix, row, column);
  return fetched;
}

// For templates that have nothing to do between the loads and their use.
template <class Kernel, class Index, class Sums>
DEVICE void fetch_and_finish(const Kernel& kernel, Index matrix, Index row, Index column,
                             const Sums& sums) {
  kernel.finish(fetch(kernel, matrix, row, column), matrix, row, column, sums);
}
