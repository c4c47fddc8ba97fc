// Passes a slice backwards through each op that keeps its positions apart.
#include "ir/slice_axes.h"

#include <algorithm>

namespace tinyfuse {

std::vector<int> operand_axes(const Graph& graph, const Node& node, int axis) {
  std::vector<int> axes(node.inputs.size(), axis);
  const bool has_axis = node.op == Op::concat || node.op == Op::scan;
  if (is_elementwise(node) || (has_axis && node.axis != axis)) return axes;
  if (node.op == Op::reduce) return {axis + (axis >= node.axis ? 1 : 0)};
  if (node.op == Op::matmul && graph[node.inputs[1]].type.rank() == 2 &&
      axis < node.type.rank() - 1)
    return {axis, kWhole};
  if ((node.op == Op::attention || node.op == Op::scores) && axis == node.type.rank() - 2) {
    std::fill(axes.begin() + 1, axes.end(), kWhole);
    return axes;
  }
  if (node.op == Op::gather && !varies_along(node, axis)) {
    axes[0] = kWhole;
    return axes;
  }
  if (node.op != Op::view) return {};
  const auto moves = [&](const Size& size) { return depends_on(size, axis_name(axis)); };
  const auto source =
      static_cast<int>(std::find_if(node.map.begin(), node.map.end(), moves) - node.map.begin());
  const bool passes = std::count_if(node.map.begin(), node.map.end(), moves) == 1 &&
                      node.map[source] == identity_index(node.shape())[axis] &&
                      graph[node.inputs[0]].shape()[source] == node.shape()[axis];
  return passes ? std::vector{source} : std::vector<int>{};
}

}  // namespace tinyfuse
