// Gives a matmul's weight an encoding: by rounding it to 8 bits, or from a checkpoint's own codes.
#pragma once

#include <optional>

#include "passes/graph/rewrite.h"

namespace tinyfuse {

// A weight is its decoded values times these scales.
struct Quantized {
  WeightEncoding encoding;
  NodeId bytes = -1;          // see WeightEncoding::stored_type
  NodeId column_scales = -1;  // f32[columns]
  NodeId depth_scales = -1;   // f32[depth], if it has them
  NodeId order = -1;          // i32[depth], if its codes are in one: see StoredEncoding
};

// These two add the work to the weight graph. `by_column` is [columns, depth]. The second gives
// nothing unless that is made of whole columns of stored weights, whose codes kernels can read.
Quantized quantize(Builder& work, NodeId by_column, Code code);
std::optional<Quantized> keep_codes(Builder& work, NodeId by_column, const StoredEncodings& stored);

// The product that `matmul` stands for, from weight nodes that hold the parts.
NodeId multiply_quantized(Builder& out, Node matmul, const Quantized& weight);

// Which nodes reach an output with no matmul or attention after them.
std::vector<bool> find_heads(const Graph& graph);

// Of the stored weight that a node only moves or converts, if there is one.
std::optional<StoredEncoding> stored_encoding_behind(const Graph& graph, NodeId id,
                                                     const StoredEncodings& stored);

}  // namespace tinyfuse
