// Reductions with the pointwise work around them: each row goes to a team of kTeam threads.
#pragma once

#include "team.cuh"

template <class Kernel>
DEVICE void reduce_rows(const Kernel& kernel) {
  using Index = typename Kernel::Index;
  constexpr int kRowsPerBlock = Kernel::kThreads / Kernel::kTeam;
  start_next_kernel();
  wait_for_earlier_kernels();
  Team<Kernel::kTeam> team{&shared_memory<TeamSlots>()};
  const Index row = static_cast<Index>(blockIdx.x) * kRowsPerBlock + threadIdx.x / Kernel::kTeam;
  if (row < kernel.rows()) kernel.process(team, row);
}
