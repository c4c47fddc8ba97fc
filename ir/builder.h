// Appends nodes to a graph and works out their types. Operands must already fit the op.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"

namespace tinyfuse {

struct Builder {
  Graph graph;
  // Given to each node that is added without its own.
  std::string name;
  std::string source_op;

  // The reference lasts until the next node is added.
  const Node& operator[](NodeId id) const { return graph[id]; }

  NodeId add(Node node);
  NodeId leaf(Op op, const std::string& leaf_name, TensorType type);  // input, weight or state
  NodeId constant(const Scalar& value, TensorType type);              // converts the value
  NodeId index(const Size& value, TensorType type);
  NodeId pointwise(Pointwise function, std::vector<NodeId> operands);
  NodeId cast(NodeId x, DType dtype);             // x itself if it has that type
  NodeId view(NodeId x, Shape shape, Index map);  // merges with a view; x itself if nothing moves
  NodeId reshape(NodeId x, const Shape& shape);
  NodeId broadcast(NodeId x, const Shape& shape);  // as NumPy aligns axes
  NodeId transpose(NodeId x, const std::vector<int>& permutation);
  NodeId gather(NodeId table, Index map, std::vector<int> axes,
                const std::vector<NodeId>& positions);
  // Writes `updates` at a vector of positions along an axis, or joins them to what is there.
  NodeId scatter(NodeId table, int axis, NodeId positions, NodeId updates,
                 std::optional<Reduction> reduction);
  NodeId concat(std::vector<NodeId> parts, int axis);
  NodeId reduce(Reduction reduction, NodeId x, int axis);
  NodeId matmul(NodeId a, NodeId b);
};

}  // namespace tinyfuse
