// Lists the programs of a plan: which sizes each handles, and which it is tuned for.
#pragma once

#include "passes/compile.h"
#include "passes/lm/unpad.h"

namespace tinyfuse {

// Appends the programs of a role's graph. Prefill stands for decode too.
void list_programs(const Plan& plan, Role role, Graph graph, std::vector<ProgramSource>& list);
void list_text_programs(const Plan& plan, Unpadded texts, int64_t capacity,
                        std::vector<ProgramSource>& list);

}  // namespace tinyfuse
