// Spreads independent jobs over the machine's cores.
#pragma once

#include <cstddef>
#include <functional>

namespace tinyfuse {

// Calls job(0) to job(count - 1), in any order. If jobs throw, rethrows one of their exceptions.
// With no number of `threads`, there is one for each core.
void parallel_for(size_t count, const std::function<void(size_t)>& job, size_t threads = 0);

}  // namespace tinyfuse
