// Runs an index map backwards, which lets a producer write straight to where a view would put it.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace tinyfuse {

// Which element of a node a kernel holds at each point of its domain. Over the points where no
// condition of the guard is negative, it visits every element exactly once.
struct Placement {
  Index index;
  std::vector<Size> guard;
};

// Simplifies a guard to few and plain conditions, so that equivalent guards compare equal.
std::vector<Size> tidy_guard(const std::vector<Size>& guard);

// Whether a condition provably holds wherever the guard does.
bool implies(const std::vector<Size>& guard, const Size& condition);

// The placement of a view, given that of its source. There is none if the view repeats elements,
// or if its inverse cannot be proved.
std::optional<Placement> invert_view(const Node& view, const Shape& source_shape,
                                     const Placement& source);

}  // namespace tinyfuse
