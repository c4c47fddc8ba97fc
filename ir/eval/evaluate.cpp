// Walks a graph in order, and holds each value only until its last use.
#include "ir/eval/evaluate.h"

#include <algorithm>
#include <optional>

#include "ir/eval/evaluate_ops.h"
#include "ir/eval/evaluate_slices.h"
#include "support/error.h"
#include "support/interruption.h"

namespace tinyfuse {
namespace {

using cpu::Array;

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

Array dispatch(const Node& node, const Bindings& sizes, std::span<const Array> in) {
  const DType dtype = node.type.dtype;
  const cpu::Extents shape = evaluate(node.shape(), sizes);
  // A scatter into an empty table still has positions to refuse.
  if (node.op != Op::scatter &&
      std::ranges::any_of(shape, [](int64_t extent) { return extent <= 0; })) {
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
    case Op::scan:
      return cpu::scan(in[0], node.axis);
    case Op::scatter:
      return cpu::scatter(node, sizes, in[0], in[1], in.subspan(2));
    case Op::matmul:
      return cpu::matmul(in[0], in[1], dtype);
    case Op::scores:
      return cpu::scores(node, sizes, in);
    case Op::attention:
      return cpu::attention(node, sizes, in);
    case Op::attention_backward:
      return cpu::attention_backward(node, sizes, in);
    case Op::cache_write:
      cpu::cache_write(node, sizes, in[0], in[1], in.subspan(2));
      return in[0];
    case Op::encode:
      return cpu::encode(node, in);
    case Op::input:
    case Op::weight:
    case Op::state:
    case Op::log_sum_exp:
      break;
  }
  internal_error("node \"{}\" cannot be computed from its inputs", node.name);
}

Array checked(const Node& node, const Bindings& sizes, const Tensor& tensor) {
  const TensorType type = stored_type(node);
  if (tensor.dtype != type.dtype || tensor.shape != evaluate(type.shape, sizes)) {
    internal_error("node \"{}\" is {} but was given {}", node.name, to_string(type),
                   to_string(tensor.type()));
  }
  return cpu::array_of(type != node.type ? cpu::decode(node, tensor) : tensor);
}

std::vector<Array> evaluate_arrays(const Graph& graph, const Bindings& sizes,
                                   const LeafSource& leaves, const std::vector<NodeId>& wanted,
                                   const std::map<NodeId, Tensor>& known) {
  const auto is_given = [&](NodeId id) { return is_leaf(graph[id]) || known.contains(id); };
  std::map<NodeId, cpu::SlicedGroup> sliced;  // long attentions, by their queries
  const auto operands_of = [&](NodeId id) -> const std::vector<NodeId>& {
    if (graph[id].op == Op::log_sum_exp) return graph[graph[id].inputs[0]].inputs;
    return sliced.contains(id) ? sliced.at(id).operands : graph[id].inputs;
  };
  std::vector<int> uses_left(graph.size(), 0);
  for (const NodeId id : wanted) ++uses_left[id];
  for (NodeId id = graph.size(); id-- > 0;) {
    if (uses_left[id] == 0 || is_given(id)) continue;
    if (graph[id].op == Op::attention) {
      auto group = cpu::find_sliced_group(graph, sizes, {id}, graph[id].type.rank() - 2, is_given);
      if (group) sliced[id] = std::move(*group);
    }
    for (const NodeId input : operands_of(id)) ++uses_left[input];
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
    std::vector<Array> inputs;
    inputs.reserve(operands_of(id).size());
    for (const NodeId input : operands_of(id)) inputs.push_back(use(input));
    values[id] = sliced.contains(id)
                     ? cpu::compute_in_slices(graph, sizes, sliced.at(id), inputs)[0]
                 : graph[id].op == Op::log_sum_exp
                     ? cpu::log_sum_exp(graph[graph[id].inputs[0]], sizes, inputs[0])
                     : cpu::compute(graph[id], sizes, inputs);
  }

  std::vector<Array> results;
  for (const NodeId id : wanted) {
    const Array array = use(id);
    // A window on a state would change under its holder at the next write.
    const bool is_window = (graph[id].op == Op::view || graph[id].op == Op::gather) &&
                           std::ranges::count(states, array.storage.get()) > 0;
    results.push_back(is_window ? cpu::dense_copy(array, array.dtype) : array);
  }
  return results;
}

std::vector<NodeId> output_nodes(const Graph& graph) {
  std::vector<NodeId> nodes;
  nodes.reserve(graph.outputs.size());
  for (const Output& output : graph.outputs) nodes.push_back(output.node);
  return nodes;
}

Tensors as_outputs(const Graph& graph, const std::vector<Array>& values) {
  Tensors outputs;
  for (size_t i = 0; i < values.size(); ++i)
    outputs[graph.outputs[i].name] = cpu::to_tensor(values[i]);
  return outputs;
}

}  // namespace

Array cpu::compute(const Node& node, const Bindings& sizes, std::span<const Array> inputs) try {
  check_interruption();
  return dispatch(node, sizes, inputs);
} catch (const Error& error) {
  const std::string_view op = node.source_op.empty() ? name_of(node.op) : node.source_op;
  fail("node \"{}\" ({}): {}", node.name, op, error.what());
}

std::vector<Tensor> evaluate_nodes(const Graph& graph, const Bindings& sizes,
                                   const LeafSource& leaves, const std::vector<NodeId>& wanted,
                                   const std::map<NodeId, Tensor>& known) {
  std::vector<Tensor> results;
  for (const Array& array : evaluate_arrays(graph, sizes, leaves, wanted, known))
    results.push_back(cpu::to_tensor(array));
  return results;
}

Tensors evaluate(const Graph& graph, const Bindings& sizes, const LeafSource& leaves) {
  return as_outputs(graph, evaluate_arrays(graph, sizes, leaves, output_nodes(graph), {}));
}

Tensors evaluate_in_slices(const Graph& graph, const Bindings& sizes, const LeafSource& leaves,
                           int axis) {
  const auto group = cpu::find_sliced_group(graph, sizes, output_nodes(graph), axis,
                                            [&](NodeId id) { return is_leaf(graph[id]); });
  if (!group) return evaluate(graph, sizes, leaves);
  const std::vector<Array> operands = evaluate_arrays(graph, sizes, leaves, group->operands, {});
  return as_outputs(graph, cpu::compute_in_slices(graph, sizes, *group, operands));
}

}  // namespace tinyfuse
