// The programs that a plan is made of: which sizes each serves, and which it is tuned for.
#pragma once

#include "passes/compile.h"

namespace tinyfuse {

// Adds the programs of a role's graph. Prefill stands for decode too.
void add_programs(Compilation& result, const CompileOptions& options, Role role, Graph graph);

}  // namespace tinyfuse
