// Makes random weights and inputs, with scales and ranges that are read off the graph.
#include "engine/weights/random.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "passes/lm/unpad.h"
#include "runtime/weights/quantized.h"
#include "support/hash.h"

namespace tinyfuse {
namespace {

// The standard fixes this engine's output, but not its distributions'. So we use none of those.
std::mt19937_64 engine_for(const std::string& name) {
  return std::mt19937_64(std::stoull(hash_hex(name).substr(0, 16), nullptr, 16));
}

// Whether the value, as it is or through views and casts, is added to something.
bool is_bias(const Graph& graph, NodeId value) {
  std::vector<bool> same(graph.size());
  same[value] = true;
  for (NodeId id = value + 1; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (std::none_of(node.inputs.begin(), node.inputs.end(), [&](NodeId in) { return same[in]; }))
      continue;
    if (node.op == Op::pointwise && node.function == Pointwise::add) return true;
    same[id] = node.op == Op::view || node.op == Op::cast;
  }
  return false;
}

// The shortest axis that the input, or an integer made from it, is a position along.
int64_t index_bound(const Graph& graph, NodeId input, const Bindings& sizes) {
  std::optional<int64_t> bound;
  std::vector<bool> reached(graph.size());
  reached[input] = true;
  for (NodeId id = input + 1; id < graph.size(); ++id) {
    const Node& node = graph[id];
    for (size_t k = 0; k < node.inputs.size(); ++k) {
      if (!reached[node.inputs[k]]) continue;
      const size_t first = node.inputs.size() - node.axes.size();  // of the positions
      if (k >= first) {
        const int64_t extent = evaluate(graph[node.inputs[0]].shape()[node.axes[k - first]], sizes);
        bound = std::min(bound.value_or(extent), extent);
      } else if (is_integer(node.type.dtype)) {
        reached[id] = true;
      }
    }
  }
  return bound.value_or(10);
}

}  // namespace

Tensor random_floats(const std::string& name, DType dtype, std::vector<int64_t> shape, float mean,
                     float deviation) {
  const Tensor tensor = Tensor::zeros(DType::f32, std::move(shape));
  std::mt19937_64 engine = engine_for(name);
  const float width = deviation * std::sqrt(12.0F);
  std::generate_n(tensor.as<float>(), tensor.count(), [&] {
    const float unit = static_cast<float>(static_cast<int32_t>(engine() >> 40)) * 0x1p-24F;
    return mean + width * (unit - 0.5F);
  });
  return convert(tensor, dtype);
}

Tensor random_integers(const std::string& name, DType dtype, std::vector<int64_t> shape,
                       int64_t bound) {
  Tensor tensor = Tensor::zeros(dtype, std::move(shape));
  std::mt19937_64 engine = engine_for(name);
  for (int64_t i = 0, count = tensor.count(); i < count; ++i) {
    tensor.set(i, static_cast<int64_t>(engine() % std::max<int64_t>(bound, 1)));
  }
  return tensor;
}

Tensor random_weight(const Graph& graph, NodeId weight) {
  const Node& node = graph[weight];
  const DType dtype = node.type.dtype;
  const std::vector<int64_t> shape = evaluate(node.shape(), {});
  if (!is_float(dtype)) return random_integers(node.name, dtype, shape, 2);
  if (shape.size() < 2) {
    return random_floats(node.name, dtype, shape, is_bias(graph, weight) ? 0 : 1, 0.1F);
  }
  // The shorter side is the model's width, whichever way round a matrix or a table is stored.
  const int64_t width = std::max<int64_t>(std::min(shape.back(), shape[shape.size() - 2]), 1);
  return random_floats(node.name, dtype, shape, 0, 1 / std::sqrt(static_cast<float>(width)));
}

RandomQuantized::RandomQuantized(const Node& weight, StoredEncoding encoding)
    : name_(weight.name),
      encoding_(std::move(encoding)),
      columns_(evaluate(weight.shape().at(1 - encoding_.depth_axis), {})),
      depth_(evaluate(weight.shape().at(encoding_.depth_axis), {})),
      groups_((depth_ + encoding_.group - 1) / encoding_.group) {}

// Their mean is 0. Those of fp8 lack the exponent's top bit, so they are below 2, and never NaN.
Tensor RandomQuantized::codes() const {
  Tensor tensor = Tensor::zeros(DType::i8, {columns_, depth_});
  std::mt19937_64 engine = engine_for(name_);
  const int shift = encoding_.code == Code::int4 ? 4 : 0;
  auto* codes = tensor.as<int8_t>();
  uint64_t bits = 0;
  for (int64_t i = 0, count = tensor.count(); i < count; ++i, bits >>= 8) {
    if (i % 8 == 0) bits = engine();
    const int code = static_cast<int8_t>(bits) >> shift;
    const int balanced = code == -128 >> shift ? 0 : code;
    codes[i] = static_cast<int8_t>(encoding_.code == Code::fp8 ? bits & 0xbf : balanced);
  }
  return tensor;
}

Tensor RandomQuantized::scales() const {
  const Code code = encoding_.code;
  const float of_codes = code == Code::fp8 ? 0.6F : code == Code::int4 ? 4.2F : 74.0F;
  const float mean = 1 / (of_codes * std::sqrt(static_cast<float>(std::min(columns_, depth_))));
  return random_floats(name_ + StoredEncoding::kScales, DType::f32, {columns_, groups_}, mean,
                       mean / 10);
}

// From -1 to 1.
Tensor RandomQuantized::zeros() const {
  Tensor tensor =
      random_floats(name_ + StoredEncoding::kZeros, DType::f32, {columns_, groups_}, 0, 0.8F);
  for (float& zero : std::span(tensor.as<float>(), tensor.count())) zero = std::round(zero);
  return tensor;
}

Tensor RandomQuantized::order() const {
  Tensor tensor = Tensor::zeros(DType::i32, {depth_});
  auto* places = tensor.as<int32_t>();
  std::iota(places, places + depth_, 0);
  std::mt19937_64 engine = engine_for(encoding_.order);
  for (int64_t i = 1; i < depth_; ++i) std::swap(places[i], places[engine() % (i + 1)]);
  return tensor;
}

Tensor RandomQuantized::values() const {
  QuantizedParts parts{codes(), scales()};
  if (encoding_.has_zeros) parts.zeros = zeros();
  if (!encoding_.order.empty()) parts.order = order();
  return dequantize(parts, encoding_);
}

Tensors random_inputs(const Graph& graph, const Bindings& sizes) {
  Tensors inputs;
  for (const NodeId id : nodes_of(graph, Op::input)) {
    const Node& node = graph[id];
    const DType dtype = node.type.dtype;
    const std::vector<int64_t> shape = evaluate(node.shape(), sizes);
    if (is_float(dtype)) {
      inputs[node.name] = random_floats(node.name, dtype, shape, 0, 1);
    } else {
      const int64_t bound = dtype == DType::boolean ? 2 : index_bound(graph, id, sizes);
      inputs[node.name] = random_integers(node.name, dtype, shape, bound);
    }
  }
  return inputs;
}

std::vector<std::vector<int32_t>> random_texts(const Graph& source, const Bindings& sizes,
                                               bool are_even) {
  const int64_t longest = sizes.at(step::kContext);
  const int64_t bound = id_bounds(source).ids;
  std::vector<std::vector<int32_t>> texts;
  for (int64_t row = 0; row < sizes.at(step::kBatch); ++row) {
    const int64_t length = are_even ? longest : longest - row * 37 % longest;
    const Tensor ids = random_integers(std::to_string(row), DType::i32, {length}, bound);
    texts.emplace_back(ids.as<int32_t>(), ids.as<int32_t>() + length);
  }
  return texts;
}

Tensor random_targets(const Plan& plan, const Bindings& sizes) {
  const int64_t batch = evaluate(plan.inputs[0].type.shape[0], sizes);
  return random_integers(step::kTargets, DType::i32, {batch * sizes.at(step::kScored)},
                         plan.language_model.value().vocabulary);
}

}  // namespace tinyfuse
