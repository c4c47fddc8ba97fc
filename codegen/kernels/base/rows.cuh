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
