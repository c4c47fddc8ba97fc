// Walks a graph in order, and holds each value only until its last use.
#include "ir/evaluate.h"

#include <algorithm>
#include <optional>

#include "ir/evaluate_ops.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using cpu::Array;

bool is_leaf(Op op) { return op == Op::input || op == Op::weight || op == Op::state; }

Array concat(const Node& node, const cpu::Extents& shape, std::span<const Array> parts) {
  Array result = cpu::new_array(node.type.dtype, shape);
  Array window = result;
  for (const Array& part : parts) {
    window.shape = part.shape;
    cpu::copy(window, part);
    window.offset += part.shape[node.axis] * window.strides[node.axis];
  }
  return result;
}

Array compute(const Node& node, const Bindings& sizes, std::span<const Array> in) {
  const DType dtype = node.type.dtype;
  const cpu::Extents shape = evaluate(node.shape(), sizes);
  if (std::ranges::any_of(shape, [](int64_t extent) { return extent <= 0; })) {
    return cpu::new_array(dtype, shape);
  }
  switch (node.op) {
    case Op::constant: {
      const Tensor value = Tensor::zeros(dtype, cpu::Extents(shape.size(), 1));
      value.set(0, node.value);
      return cpu::with_shape(cpu::array_of(value), shape);
    }
    case Op::index:
      return cpu::index(node, sizes);
    case Op::pointwise:
      return cpu::pointwise(node.function, in, dtype);
    case Op::cast:
      return cpu::cast(in[0], dtype);
    case Op::view:
    case Op::gather:
      return cpu::gather(node, sizes, in[0], in.subspan(1));
    case Op::concat:
      return concat(node, shape, in);
    case Op::reduce:
      return cpu::reduce(node.reduction, in[0], node.axis, dtype);
    case Op::matmul:
      return cpu::matmul(in[0], in[1], dtype);
    case Op::scores:
      return cpu::scores(in[0], in[1], dtype);
    case Op::attention:
      return cpu::attention(node, sizes, in);
    case Op::cache_write:
      cpu::cache_write(node, sizes, in[0], in[1], in.subspan(2));
      return in[0];
    case Op::input:
    case Op::weight:
    case Op::state:
      break;
  }
  internal_error("node \"{}\" is a leaf, and cannot be computed", node.name);
}

Array checked(const Node& node, const Bindings& sizes, const Tensor& tensor) {
  if (tensor.dtype != node.type.dtype || tensor.shape != evaluate(node.shape(), sizes)) {
    internal_error("node \"{}\" is {} but was given {}", node.name, to_string(node.type),
                   to_string(tensor.type()));
  }
  return cpu::array_of(tensor);
}

}  // namespace

std::vector<Tensor> evaluate_nodes(const Graph& graph, const Bindings& sizes,
                                   const LeafSource& leaves, const std::vector<NodeId>& wanted,
                                   const std::map<NodeId, Tensor>& known) {
  const auto is_given = [&](NodeId id) { return is_leaf(graph[id].op) || known.contains(id); };
  std::vector<int> uses_left(graph.size(), 0);
  for (const NodeId id : wanted) ++uses_left[id];
  for (NodeId id = graph.size(); id-- > 0;) {
    if (uses_left[id] == 0 || is_given(id)) continue;
    for (const NodeId input : graph[id].inputs) ++uses_left[input];
  }

  std::vector<std::optional<Array>> values(graph.size());
  std::vector<const std::byte*> states;
  const auto use = [&](NodeId id) {
    std::optional<Array>& value = values[id];
    if (!value) {
      value = checked(graph[id], sizes, known.contains(id) ? known.at(id) : leaves(graph[id]));
      if (graph[id].op == Op::state) states.push_back(value->storage.get());
    }
    Array array = *value;
    if (--uses_left[id] == 0) value.reset();
    return array;
  };

  for (NodeId id = 0; id < graph.size(); ++id) {
    if (uses_left[id] == 0 || is_given(id)) continue;
    const Node& node = graph[id];
    std::vector<Array> inputs;
    inputs.reserve(node.inputs.size());
    for (const NodeId input : node.inputs) inputs.push_back(use(input));
    try {
      values[id] = compute(node, sizes, inputs);
    } catch (const Error& error) {
      const std::string_view op = node.source_op.empty() ? name_of(node.op) : node.source_op;
      fail("node \"{}\" ({}): {}", node.name, op, error.what());
    }
  }

  std::vector<Tensor> results;
  for (const NodeId id : wanted) {
    const Array array = use(id);
    // A window on a state would change under its holder at the next write.
    const bool is_window = (graph[id].op == Op::view || graph[id].op == Op::gather) &&
                           std::ranges::count(states, array.storage.get()) > 0;
    results.push_back(cpu::to_tensor(is_window ? cpu::dense_copy(array, array.dtype) : array));
  }
  return results;
}

Tensors evaluate(const Graph& graph, const Bindings& sizes, const LeafSource& leaves) {
  std::vector<NodeId> wanted;
  wanted.reserve(graph.outputs.size());
  for (const Output& output : graph.outputs) wanted.push_back(output.node);
  const std::vector<Tensor> values = evaluate_nodes(graph, sizes, leaves, wanted);
  Tensors outputs;
  for (size_t i = 0; i < values.size(); ++i) outputs[graph.outputs[i].name] = values[i];
  return outputs;
}

}  // namespace tinyfuse
