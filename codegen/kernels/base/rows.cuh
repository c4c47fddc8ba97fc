// Reductions with the pointwise work around them: each row goes to a team of kTeam threads.
#pragma once

#include "base/team.cuh"

// Its `process(team, row)` loads, reduces and stores one row.
template <class Kernel>
concept RowsKernel = requires(const Kernel kernel) {
  Kernel::kTeam;
  kernel.rows();
};

template <RowsKernel Kernel>
DEVICE void reduce_rows(const Kernel& kernel, Task task = own_task()) {
  using Index = typename Kernel::Index;
  constexpr int kRowsPerBlock = Kernel::kThreads / Kernel::kTeam;
  Team<Kernel::kTeam> team{&task.shared<TeamSlots>()};
  const Index row = static_cast<Index>(task.index) * kRowsPerBlock + threadIdx.x / Kernel::kTeam;
  if (row < kernel.rows()) kernel.process(team, row);
}

// The `second_` members of a kernel, under the names that reduce_rows asks for.
template <class Kernel>
struct SecondRows {
  using Index = typename Kernel::Index;
  static constexpr int kThreads = Kernel::kThreads;
  static constexpr int kTeam = Kernel::kSecondTeam;
  const Kernel& kernel;
  DEVICE Index rows() const { return kernel.second_rows(); }
  DEVICE void process(Team<kTeam>& team, Index row) const { kernel.second_process(team, row); }
};

// Two independent reductions: the first blocks take one, and the rest the other.
template <RowsKernel Kernel>
DEVICE void reduce_rows_of_two(const Kernel& kernel, Task task = own_task()) {
  const u32 first_blocks = kernel.first_blocks();
  if (task.index < first_blocks) {
    reduce_rows(kernel, task);
  } else {
    reduce_rows(SecondRows<Kernel>{kernel}, {task.index - first_blocks, task.memory});
  }
}
