// Describes what this machine offers: the driver, its GPUs, NVRTC and the caches.
#pragma once

#include <string>

namespace tinyfuse {

// A line for each. Something that is missing is described, and is no Error.
std::string describe_machine();

}  // namespace tinyfuse
