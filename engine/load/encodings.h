// Finds which of a graph's weights its checkpoint has quantized, and how.
#pragma once

#include <set>

#include "engine/load/source.h"
#include "runtime/weights/checkpoint.h"
#include "runtime/weights/quantization_config.h"

namespace tinyfuse {

// Of a source that reads a checkpoint. Throws an Error for what tinyfuse does not follow.
QuantizationConfig quantization_of(const Source& source);

// Makes `checkpoint` give the graph's quantized weights under their own names. Gives the tensors
// that this accounts for.
std::set<const StoredTensor*> add_quantized_weights(const Source& source,
                                                    const QuantizationConfig& config,
                                                    Checkpoint& checkpoint);

// Of the weights that an open checkpoint has quantized and no adapter changes.
StoredEncodings encodings_in(const Source& source, const Checkpoint& checkpoint);

// What the source is compiled for: a plan's own, or else its checkpoint's. If the config is a
// quantized one, this downloads the weights.
StoredEncodings encodings_of(const Source& source);

// A linear layer's weight is [outputs, inputs], and is transposed on its way to the matmul. GPT-2's
// is not.
bool is_multiplied_as_stored(const Graph& graph, NodeId weight);

// The weights that a plan's work on weights may read: the graph's, and the parts of those.
std::map<std::string, TensorType> weight_types(const Graph& graph,
                                               const StoredEncodings& encodings);

}  // namespace tinyfuse
