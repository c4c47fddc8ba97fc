// Loads each weight node's values, and checks them on their way to a device.
#include "engine/weights/weights.h"

#include <algorithm>
#include <mutex>

#include "engine/load/encodings.h"
#include "engine/load/open_checkpoint.h"
#include "engine/weights/random.h"
#include "runtime/weights/quantized.h"
#include "support/error.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

// These are taken as they are, NaN included, as in PyTorch. Only our own rounding is checked.
Weights weights_in_memory(const Source& source) {
  Weights weights{
      [tensors = source.origins.in_memory](const Node& node) { return tensors.at(node.name); }};
  for (const NodeId id : parameters_of(source.loaded)) {
    const std::string& name = source.graph()[id].name;
    weights.parameters[name] = {source.name, name};
  }
  return weights;
}

using Loaders = std::map<std::string, std::function<Tensor()>>;

// `Weight` is a QuantizedWeight or a RandomQuantized.
template <class Weight>
void add_parts(Loaders& loaders, const std::string& name, const StoredEncoding& encoding,
               const std::shared_ptr<const Weight>& weight) {
  loaders[name + StoredEncoding::kCodes] = [weight] { return weight->codes(); };
  loaders[name + StoredEncoding::kScales] = [weight] { return weight->scales(); };
  if (encoding.has_zeros)
    loaders[name + StoredEncoding::kZeros] = [weight] { return weight->zeros(); };
  if (!encoding.order.empty()) loaders[encoding.order] = [weight] { return weight->order(); };
}

// A plan's kernels decode what they were compiled for. They take any other weight by its values.
void check_encodings(const Source& source, const StoredEncodings& found) {
  if (!source.plan) return;
  for (const auto& [name, encoding] : source.plan->options.encodings) {
    if (found.contains(name) && found.at(name) == encoding) continue;
    fail(
        "{}: the plan was compiled for a checkpoint that quantizes the weight {}, which {}. "
        "Compile "
        "a plan for these weights.",
        source.name, in_quotes(name),
        found.contains(name)     ? "this one quantizes in another way"
        : source.origins.adapter ? "this one does not, or the adapter changes"
                                 : "this one does not");
  }
}

Weights weights_in_checkpoint(const Source& source) {
  const Graph& graph = source.graph();
  const std::shared_ptr<const Checkpoint> checkpoint = open_checkpoint(source);
  StoredTensors stored;
  for (const NodeId id : nodes_of(graph, Op::weight))
    stored[graph[id].name] = stored_weight(source, *checkpoint, graph[id]);
  std::map<std::string, WeightName> parameters;
  for (const NodeId id : parameters_of(source.loaded)) {
    const StoredTensor& tensor = stored.at(graph[id].name);
    parameters[graph[id].name] = {tensor.file->path(), tensor.name};
  }
  const StoredEncodings encodings = encodings_in(source, *checkpoint);
  check_encodings(source, encodings);
  Loaders parts;
  for (const auto& [name, encoding] : encodings)
    add_parts(parts, name, encoding, stored.at(name).quantized);
  const auto load = [stored, parameters, parts](const Node& node) {
    if (parts.contains(node.name)) return parts.at(node.name)();
    const Tensor tensor = stored.at(node.name).load();
    const auto parameter = parameters.find(node.name);
    if (parameter == parameters.end()) return convert(tensor, node.type.dtype);
    return convert_parameter(tensor, node.type.dtype, parameter->second);
  };
  std::erase_if(stored,
                [](const auto& each) { return each.second.update || each.second.quantized; });
  return {load, std::move(parameters), std::move(stored)};
}

}  // namespace

Weights random_weights(const Graph& graph, const StoredEncodings& encodings) {
  std::map<std::string, NodeId> ids;
  Loaders quantized;
  for (const NodeId id : nodes_of(graph, Op::weight)) {
    const Node& node = graph[id];
    ids[node.name] = id;
    if (!encodings.contains(node.name)) continue;
    const auto weight = std::make_shared<const RandomQuantized>(node, encodings.at(node.name));
    add_parts(quantized, node.name, encodings.at(node.name), weight);
    quantized[node.name] = [weight, to = node.type.dtype] { return convert(weight->values(), to); };
  }
  return {[graph, ids, quantized](const Node& node) {
    if (quantized.contains(node.name)) return quantized.at(node.name)();
    return random_weight(graph, ids.at(node.name));
  }};
}

Weights open_weights(const Source& source) {
  const Graph& graph = source.graph();
  const std::vector<NodeId> ids = nodes_of(graph, Op::weight);
  if (ids.empty() || source.origins.random_weights)
    return random_weights(graph, encodings_of(source));
  if (!source.origins.in_memory.empty()) return weights_in_memory(source);
  if (source.origins.bundle) {
    fail(
        "{}: this needs the original weights, and a bundle has only those prepared for a GPU. Give "
        "the checkpoint as [[weights]].",
        source.name);
  }
  if (!source.origins.weights) {
    fail(
        "{}: the graph has weights, such as \"{}\". Give [[weights]] a checkpoint folder, a "
        ".safetensors file, a hub name or `random`.",
        source.name, graph[ids.front()].name);
  }
  return weights_in_checkpoint(source);
}

LeafSource load_weights(const Source& source) {
  Weights weights = open_weights(source);
  if (!source.origins.weights) return weights;
  const Graph& graph = source.graph();
  const std::vector<NodeId> ids = nodes_of(graph, Op::weight);
  Tensors tensors;
  for (const NodeId id : ids) tensors[graph[id].name] = {};
  parallel_for(ids.size(),
               [&](size_t i) { tensors.at(graph[ids[i]].name) = weights(graph[ids[i]]); });
  return [tensors = std::move(tensors)](const Node& node) { return tensors.at(node.name); };
}

WeightBytes bytes_of(Tensor tensor) {
  return {tensor.bytes(), [data = std::move(tensor.data)](size_t offset, std::span<std::byte> to) {
            std::copy_n(data.get() + offset, to.size(), to.begin());
          }};
}

Tensor prepare_weight(const Graph& work, const Weights& weights, const std::string& name) {
  const auto output = std::ranges::find(work.outputs, name, &Output::name);
  if (output == work.outputs.end()) internal_error("nothing makes the weight \"{}\"", name);
  Tensor tensor = evaluate_nodes(work, {}, weights.load, {output->node}).front();
  refuse_overflow(work, output->node, tensor, weights.load, weights.parameters);
  return tensor;
}

WeightSource prepare_weights(const Plan& plan, Weights weights) {
  return [work = plan.weights, weights = std::move(weights)](const std::string& name) {
    return bytes_of(prepare_weight(work, weights, name));
  };
}

LeafSource remember(LeafSource weights) {
  return [weights = std::move(weights), kept = std::make_shared<Tensors>(),
          mutex = std::make_shared<std::mutex>()](const Node& node) {
    const std::lock_guard<std::mutex> lock(*mutex);
    const auto found = kept->find(node.name);
    if (found != kept->end()) return found->second;
    return (*kept)[node.name] = weights(node);
  };
}

}  // namespace tinyfuse
