// Tells which of a gather's positions a program's kernels bounds-check.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace tinyfuse {

// Whether a position is made of the lengths, pages and offsets of a step, which the host keeps in
// range.
bool is_own_position(const Graph& graph, NodeId position);

// A kernel checks a position as it reads by it, so it misses one whose element is sliced off or
// masked. This marks the gathers that may have such an element.
std::vector<bool> find_gathers_read_in_part(const Graph& graph);

// The gathers and scatters that come after several matmuls, though their positions are pointwise
// work on inputs, as a loss's targets are. A caller waits for the last check, so theirs go first.
std::vector<NodeId> find_late_lookups(const Graph& graph);

// A view without the axes along which it only repeats its source: they have at most one element.
Node without_broadcast(Node view);

}  // namespace tinyfuse
