// Computes a group of nodes a slice at a time, so that its large values, such as an attention's
// scores, never exist whole.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "ir/array.h"
#include "ir/graph.h"

namespace tinyfuse::cpu {

struct SlicedGroup {
  struct Member {
    int axis;                       // along which it is sliced
    std::vector<int> operand_axes;  // as in ir/slice_axes.h
  };
  std::vector<NodeId> results;
  std::map<NodeId, Member> members;
  std::vector<NodeId> operands;  // what the members read from outside
  int64_t length = 0;            // of a slice
};

// The results, sliced along `axis`, and the nodes behind them as far as the first matrix products.
// Nothing if they are small enough to compute whole. No node that `is_given` joins.
std::optional<SlicedGroup> find_sliced_group(const Graph& graph, const Bindings& sizes,
                                             const std::vector<NodeId>& results, int axis,
                                             const std::function<bool(NodeId)>& is_given);

// Gives the group's results from the values of its operands.
std::vector<Array> compute_in_slices(const Graph& graph, const Bindings& sizes,
                                     const SlicedGroup& group, std::span<const Array> operands);

}  // namespace tinyfuse::cpu
