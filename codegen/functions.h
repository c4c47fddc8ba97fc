// Prints a kernel's functions as the members that its template calls.
#pragma once

#include <span>

#include "codegen/statements.h"

namespace tinyfuse {

// `cases` is one function, or all the cases of one.
Lines print_function(const Kernel& kernel, std::span<const Function> cases, const Namer& namer);

}  // namespace tinyfuse
