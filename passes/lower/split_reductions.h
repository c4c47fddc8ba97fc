// Splits the reductions that have too few rows to fill the card.
#pragma once

#include "ir/graph.h"

namespace tinyfuse {

// Of a sum that would be 0 but for rounding, so that no two evaluations agree on it.
inline constexpr const char* kResidueRemark =
    "It also sums what rounding took from each part's mean.";

Graph split_reductions(const Graph& graph, const Bindings& typical);

}  // namespace tinyfuse
