// Splits the reductions that have too few rows to fill the card.
#pragma once

#include "ir/graph.h"

namespace tinyfuse {

Graph split_reductions(const Graph& graph, const Bindings& typical);

}  // namespace tinyfuse
