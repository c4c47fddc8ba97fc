// Writes the matmuls that would leave a tile nearly empty as reductions.
#pragma once

#include "ir/graph.h"
#include "ir/plan/target.h"

namespace tinyfuse {

Graph reduce_thin_matmuls(const Graph& graph, const Target& target, const Bindings& typical);

}  // namespace tinyfuse
