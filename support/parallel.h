// Spreading independent jobs over the machine's cores.
#pragma once

#include <cstddef>
#include <functional>

namespace tinyfuse {

// Calls job(0) to job(count - 1), in any order. If jobs throw, rethrows one of their exceptions.
void parallel_for(size_t count, const std::function<void(size_t)>& job);

}  // namespace tinyfuse
