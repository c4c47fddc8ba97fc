// Fused kernels, as the passes build them and codegen prints them.
#pragma once

#include <string>

namespace tinyfuse {
struct Kernel {};
std::string to_string(const Kernel& kernel);
}  // namespace tinyfuse
