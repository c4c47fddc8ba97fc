// Gives two neighbouring reductions that need nothing of each other one kernel.
#pragma once

#include "passes/fusion/fuse.h"

namespace tinyfuse {

// Pairs such rows groups, if their code together is at most `largest` instructions.
void pair_rows(const Graph& graph, Fusion& fusion, int largest);

}  // namespace tinyfuse
