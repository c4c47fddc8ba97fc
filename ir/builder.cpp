// Works out the type of each op's result as its node is added.
#include "ir/builder.h"

#include <utility>

namespace tinyfuse {

NodeId Builder::add(Node node) {
  if (node.name.empty()) node.name = name;
  if (node.source_op.empty()) node.source_op = source_op;
  graph.nodes.push_back(std::move(node));
  return graph.size() - 1;
}

NodeId Builder::leaf(Op op, const std::string& leaf_name, TensorType type) {
  graph.nodes.push_back({.op = op, .type = std::move(type), .name = leaf_name});
  return graph.size() - 1;
}

NodeId Builder::constant(const Scalar& value, TensorType type) {
  const Scalar converted = convert(value, type.dtype);
  return add({.op = Op::constant, .type = std::move(type), .value = converted});
}

NodeId Builder::index(const Size& value, TensorType type) {
  return add({.op = Op::index, .type = std::move(type), .map = {value}});
}

NodeId Builder::pointwise(Pointwise function, std::vector<NodeId> operands) {
  TensorType type = graph[operands.back()].type;
  if (info_of(function).gives_bool) type.dtype = DType::boolean;
  return add({.op = Op::pointwise,
              .type = std::move(type),
              .inputs = std::move(operands),
              .function = function});
}

NodeId Builder::cast(NodeId x, DType dtype) {
  if (graph[x].type.dtype == dtype) return x;
  return add({.op = Op::cast, .type = {dtype, graph[x].shape()}, .inputs = {x}});
}

NodeId Builder::view(NodeId x, Shape shape, Index map) {
  std::string viewed;
  if (graph[x].op == Op::view) {
    viewed = graph[x].name == name ? graph[x].viewed : graph[x].name;
    map = apply_map(graph[x].map, map);
    x = graph[x].inputs[0];
  }
  if (shape == graph[x].shape() && map == identity_index(shape)) return x;
  return add({.op = Op::view,
              .type = {graph[x].type.dtype, std::move(shape)},
              .inputs = {x},
              .viewed = std::move(viewed),
              .map = std::move(map)});
}

NodeId Builder::reshape(NodeId x, const Shape& shape) {
  return view(x, shape, unflatten(flatten(identity_index(shape), shape), graph[x].shape()));
}

NodeId Builder::broadcast(NodeId x, const Shape& shape) {
  const Index result = identity_index(shape);
  Index map(result.end() - graph[x].type.rank(), result.end());
  for (size_t axis = 0; axis < map.size(); ++axis) {
    if (graph[x].shape()[axis] == 1) map[axis] = 0;
  }
  return view(x, shape, map);
}

NodeId Builder::transpose(NodeId x, const std::vector<int>& permutation) {
  Shape shape;
  for (const int axis : permutation) shape.push_back(graph[x].shape()[axis]);
  const Index result = identity_index(shape);
  Index map(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) map[permutation[axis]] = result[axis];
  return view(x, shape, map);
}

NodeId Builder::gather(NodeId table, Index map, std::vector<int> axes,
                       const std::vector<NodeId>& positions) {
  Node node{.op = Op::gather,
            .type = {graph[table].type.dtype, graph[positions[0]].shape()},
            .inputs = {table},
            .map = std::move(map),
            .axes = std::move(axes)};
  node.inputs.insert(node.inputs.end(), positions.begin(), positions.end());
  return add(std::move(node));
}

NodeId Builder::scatter(NodeId table, int axis, NodeId positions, NodeId updates,
                        std::optional<Reduction> reduction) {
  const Shape shape = graph[updates].shape();
  Index map = identity_index(shape);
  positions = view(positions, shape, {std::exchange(map[axis], 0)});
  return add({.op = Op::scatter,
              .type = graph[table].type,
              .inputs = {table, updates, positions},
              .reduction = reduction.value_or(Reduction::sum),
              .map = std::move(map),
              .axes = {axis},
              .combines = reduction.has_value()});
}

NodeId Builder::concat(std::vector<NodeId> parts, int axis) {
  TensorType type = graph[parts[0]].type;
  type.shape[axis] = 0;
  for (const NodeId part : parts) type.shape[axis] = type.shape[axis] + graph[part].shape()[axis];
  return add({.op = Op::concat, .type = std::move(type), .inputs = std::move(parts), .axis = axis});
}

NodeId Builder::reduce(Reduction reduction, NodeId x, int axis) {
  TensorType type = graph[x].type;
  type.shape.erase(type.shape.begin() + axis);
  if (reduction == Reduction::argmax) type.dtype = DType::i64;
  return add({.op = Op::reduce,
              .type = std::move(type),
              .inputs = {x},
              .reduction = reduction,
              .axis = axis});
}

NodeId Builder::matmul(NodeId a, NodeId b) {
  TensorType type = graph[a].type;
  type.shape.back() = graph[b].shape().back();
  return add({.op = Op::matmul, .type = std::move(type), .inputs = {a, b}});
}

}  // namespace tinyfuse
