// Prints a kernel's functions as the members that its template calls.
#pragma once

#include "codegen/statements.h"

namespace tinyfuse {

Lines print_function(const Kernel& kernel, const Function& function, const Namer& namer);

}  // namespace tinyfuse
