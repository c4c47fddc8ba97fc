// Matches a checkpoint's quantized modules with a graph's weights, by the names that those may
// have.
#include "engine/load/encodings.h"

#include <algorithm>

#include "engine/load/open_checkpoint.h"
#include "runtime/weights/find_quantized.h"
#include "runtime/weights/quantized.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// AutoGPTQ gave every quantized layer a bias, which is all zeros where the model has none.
const StoredTensor* idle_bias(const Checkpoint& checkpoint, const std::string& weight) {
  const StoredTensor* bias =
      checkpoint.find_stored({weight.substr(0, weight.rfind('.') + 1) + "bias"});
  if (bias == nullptr || !bias->dtype) return nullptr;
  const Tensor values = convert(bias->load(), DType::f32);
  const auto is_zero = [](float value) { return value == 0; };
  return std::ranges::all_of(std::span(values.as<float>(), values.count()), is_zero) ? bias
                                                                                     : nullptr;
}

}  // namespace

QuantizationConfig quantization_of(const Source& source) {
  if (source.text.config.empty() || !source.origins.weights) return {};
  return with_error_context(source.origins.weights->name(), [&] {
    return read_quantization_config(parse_json(source.text.config)["quantization_config"]);
  });
}

std::set<const StoredTensor*> add_quantized_weights(const Source& source,
                                                    const QuantizationConfig& config,
                                                    Checkpoint& checkpoint) {
  const Graph& graph = source.graph();
  std::set<const StoredTensor*> used;
  for (const NodeId id : nodes_of(graph, Op::weight)) {
    const Node& node = graph[id];
    if (!is_float(node.type.dtype) || node.type.rank() != 2) continue;
    for (const std::string& name : source.loaded.weight_names.at(node.name)) {
      if (const auto weight = find_quantized(checkpoint, config, name, evaluate(node.shape(), {}),
                                             is_multiplied_as_stored(graph, id))) {
        checkpoint.put(*weight);
        for (const std::string& part : part_names(config, name))
          used.insert(checkpoint.find_stored({part}));
        used.insert(idle_bias(checkpoint, name));
      }
      if (checkpoint.find_stored({name})) break;
    }
  }
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (is_activation_scale(config, name)) used.insert(&tensor);
  }
  used.erase(nullptr);
  return used;
}

StoredEncodings encodings_in(const Source& source, const Checkpoint& checkpoint) {
  const Graph& graph = source.graph();
  StoredEncodings encodings;
  std::map<std::vector<int32_t>, std::string> orders;
  for (const NodeId id : nodes_of(graph, Op::weight)) {
    const StoredTensor& tensor = stored_weight(source, checkpoint, graph[id]);
    const QuantizedWeight* weight = tensor.update ? nullptr : tensor.quantized.get();
    if (weight == nullptr) continue;
    // Groups that run along the outputs are no encoding.
    if (weight->encoding.depth_axis == 1 && is_multiplied_as_stored(graph, id)) continue;
    StoredEncoding& encoding = encodings[graph[id].name] = weight->encoding;
    if (!weight->places.empty())
      encoding.order = orders.try_emplace(weight->places, graph[id].name + "#order").first->second;
  }
  return encodings;
}

StoredEncodings encodings_of(const Source& source) {
  if (source.plan) return source.plan->options.encodings;
  if (quantization_of(source).method == QuantizationMethod::none) return {};
  return encodings_in(source, *open_checkpoint(source));
}

bool is_multiplied_as_stored(const Graph& graph, NodeId weight) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    if (node.op != Op::matmul) return false;
    const Node& right = graph[node.inputs[1]];
    return node.inputs[1] == weight || (right.op == Op::cast && right.inputs[0] == weight);
  });
}

std::map<std::string, TensorType> weight_types(const Graph& graph,
                                               const StoredEncodings& encodings) {
  std::map<std::string, TensorType> types;
  for (const NodeId id : nodes_of(graph, Op::weight)) {
    const Node& node = graph[id];
    types[node.name] = node.type;
    const auto found = encodings.find(node.name);
    if (found == encodings.end() || node.type.rank() != 2) continue;
    const StoredEncoding& encoding = found->second;
    std::vector<int64_t> shape = evaluate(node.shape(), {});
    if (encoding.depth_axis == 0) std::swap(shape[0], shape[1]);
    const TensorType of_groups{DType::f32,
                               {shape[0], (shape[1] + encoding.group - 1) / encoding.group}};
    types[node.name + StoredEncoding::kCodes] = {DType::i8, {shape[0], shape[1]}};
    types[node.name + StoredEncoding::kScales] = of_groups;
    if (encoding.has_zeros) types[node.name + StoredEncoding::kZeros] = of_groups;
    if (!encoding.order.empty()) types[encoding.order] = {DType::i32, {Size(shape[1])}};
  }
  return types;
}

}  // namespace tinyfuse
