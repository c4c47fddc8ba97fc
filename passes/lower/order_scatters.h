// Rewrites scatters so that the order of their updates, which threads do not keep, does not matter.
#pragma once

#include "ir/bind.h"

namespace tinyfuse {

// Afterwards the updates that meet at one position are equal, or are integers that are summed, or
// the largest is kept and none is negative.
Graph order_scatters(const Graph& graph, const Bindings& typical);

}  // namespace tinyfuse
