// Defines the interface through which every matmul and attention template hands over its sums.
//
// A kernel's `finish` takes the sums of kWidth adjacent columns and does all the pointwise work
// and the stores. Its loads are apart from it, so that a template can start them early. Those of
// `fetch_settled` read weights and the program's inputs, and need not even wait for the kernel
// ahead. Those of `fetch_fresh` come after them, and read what earlier kernels wrote.
//
// A tiled matmul may have `reduce` instead. The threads that hold kPart adjacent sums of a row then
// reduce them as a team, and `fetch_part` has the loads. It may also have `summarise`, in which the
// threads that hold a row work out a few values for it before the product. `finish` finds them in
// `fetched.of_row`.
#pragma once

#include "base/team.cuh"

template <class Kernel>
concept HasEpilogue = requires {
  typename Kernel::Index;
  typename Kernel::Fetched;
  Kernel::kWidth;
  Kernel::kThreads;
  Kernel::kSharedBytes;
};

// [rows, depth] x [depth, columns]. Depth is K, the inner dimension.
template <class Kernel>
concept MatmulKernel = HasEpilogue<Kernel> && requires(const Kernel kernel) {
  kernel.rows();
  kernel.columns();
  kernel.depth();
};

template <class Kernel>
constexpr bool kReduces = requires {
  Kernel::kPart;
};

template <class Kernel>
constexpr int kPartOf = [] {
  if constexpr (kReduces<Kernel>) return Kernel::kPart;
  return 1;
}();

template <class Kernel>
constexpr bool kSummarises = requires {
  Kernel::kRowValues;
};

template <int Threads, class Kernel, class Index>
DEVICE typename Kernel::Fetched fetch_part(const Kernel& kernel, Index matrix, Index row,
                                           Index column) {
  typename Kernel::Fetched fetched;
  Team<Threads> team{};
  const Index rows = kernel.rows();
  kernel.fetch_part(fetched, team, matrix * rows + min(row, rows - 1),
                    column < kernel.columns() ? column / Kernel::kPart : 0, row < rows);
  return fetched;
}

// `sums` are this thread's runs of the part that starts at `column`. The whole warp must call it
// for one part, so a row past the edge goes through the motions.
template <int Threads, class Kernel, class Index, class Sums>
DEVICE void reduce_part(const Kernel& kernel, const typename Kernel::Fetched& fetched, Index matrix,
                        Index row, Index column, const Sums& sums) {
  if (column >= kernel.columns()) return;
  Team<Threads> team{};
  const Index rows = kernel.rows();
  kernel.reduce(team, matrix * rows + min(row, rows - 1), column / Kernel::kPart, row < rows,
                fetched, sums);
}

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
