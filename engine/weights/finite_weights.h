// Refuses a weight that holds NaN or infinity, as it is stored or once it is rounded to 16 bits.
#pragma once

#include "engine/load/source.h"
#include "ir/eval/evaluate.h"

namespace tinyfuse {

bool is_finite(DType dtype, std::span<const std::byte> bytes);
inline bool is_finite(const Tensor& tensor) {
  return is_finite(tensor.dtype, {tensor.data.get(), tensor.bytes()});
}

// The weight nodes that must be finite. In a graph with a model_type they all must, since they are
// a trained model's parameters. Any other graph may keep constants among them, such as a mask with
// -inf, so there it is those from which a NaN or an infinity is sure to reach a matmul.
std::set<NodeId> parameters_of(const LoadedGraph& loaded);

// How messages name a weight.
struct WeightName {
  std::string file;
  std::string tensor;
};

// Converts a parameter to its node's type. Throws an Error unless it is finite before and after.
Tensor convert_parameter(const Tensor& stored, DType to, const WeightName& name);

// `prepared` is the value of `id` in a plan's work on weights. Throws an Error if rounding on the
// way to it made one of the `parameters`, which go by their nodes' names, infinite.
void refuse_overflow(const Graph& work, NodeId id, const Tensor& prepared, const LeafSource& leaves,
                     const std::map<std::string, WeightName>& parameters);

}  // namespace tinyfuse
