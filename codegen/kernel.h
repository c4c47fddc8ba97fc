// Prints one kernel: its struct, and the entry point that hands that to a template.
#pragma once

#include <set>
#include <string>

#include "codegen/statements.h"

namespace tinyfuse {

// `type_names` are those that the file has so far.
Lines print_kernel(const Kernel& kernel, std::set<std::string>& type_names);
// The same for a body of a persistent kernel's stages, which must come before that kernel.
Lines print_body(const Kernel& body, std::set<std::string>& type_names);

}  // namespace tinyfuse
