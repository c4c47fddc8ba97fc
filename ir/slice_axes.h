// Tells how a slice of a node's result is made from slices of its operands.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace tinyfuse {

inline constexpr int kWhole = -1;

// For each operand of a node of which only a range along `axis` is wanted, the axis along which the
// same range of that operand is wanted, or kWhole. Empty if a slice cannot pass the node.
std::vector<int> operand_axes(const Graph& graph, const Node& node, int axis);

}  // namespace tinyfuse
