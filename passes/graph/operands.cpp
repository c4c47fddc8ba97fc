// Maps between the axes of a node and an operand's matrices, rows and columns.
#include "passes/graph/operands.h"

#include <algorithm>

#include "passes/graph/queries.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

Shape shape_by_rows(const Graph& graph, const Operand& operand) {
  Shape shape = graph[operand.node].shape();
  if (operand.transposed) std::iter_swap(shape.end() - 1, shape.end() - 2);
  return shape;
}

NodeId scores_of(const Graph& graph, const Node& attention) {
  for (const NodeId id : chain_of(graph, attention.inputs[0])) {
    if (graph[id].op == Op::scores) return id;
  }
  internal_error("attention \"{}\" has no scores", attention.name);
}

}  // namespace

bool Operand::is_ragged(const Graph& graph) const {
  return sequences && graph[node].shape()[batch_axes] != sequences;
}

Shape Operand::batch_shape(const Graph& graph) const {
  Shape shape(graph[node].shape().begin(), graph[node].shape().begin() + batch_axes);
  if (sequences) shape.insert(shape.begin(), *sequences);
  return shape;
}

Size Operand::rows(const Graph& graph) const {
  if (sequences && !is_ragged(graph)) return 1;
  const Shape shape = shape_by_rows(graph, *this);
  return element_count({shape.begin() + batch_axes, shape.end() - 1});
}

Size Operand::columns(const Graph& graph) const { return shape_by_rows(graph, *this).back(); }

Index Operand::index(const Graph& graph, const Size& matrix, const Size& row,
                     const Size& column) const {
  const Shape shape = shape_by_rows(graph, *this);
  Index index = unflatten(matrix, batch_shape(graph));
  const Size place = sequences && !is_ragged(graph) ? index.front() : row;
  if (sequences) index.erase(index.begin());
  for (const Size& position : unflatten(place, {shape.begin() + batch_axes, shape.end() - 1}))
    index.push_back(position);
  index.insert(transposed ? index.end() - 1 : index.end(), column);
  return index;
}

std::vector<Operand> operands_of(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  const int batch_axes = graph[node.inputs[1]].type.rank() - 2;
  if (node.op == Op::matmul)
    return {{node.inputs[0], batch_axes}, {node.inputs[1], batch_axes, true}};
  const Node& scores = graph[scores_of(graph, node)];
  Operand queries{scores.inputs[0], node.type.rank() - 2};
  if (node.op == Op::attention_backward) {
    std::vector all{queries, queries.of(scores.inputs[1]),
                    queries.of(node.inputs[backward::kIncoming])};
    if (node.gradient != Gradient::values)
      all.push_back(queries.of(node.inputs[backward::kValues]));
    return all;
  }
  if (is_packed(node)) queries.sequences = graph[node.inputs.back()].shape()[0] - 1;
  if (batch_axes == queries.batch_axes)
    return {queries, queries.of(scores.inputs[1]), queries.of(node.inputs[1])};
  return {queries, {scores.inputs[1], batch_axes}, {node.inputs[1], batch_axes}};
}

}  // namespace tinyfuse
