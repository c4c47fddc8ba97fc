// Stores a matmul's weight as 8-bit integers, with a scale for each column and each position in K.
#pragma once

#include "passes/graph/rewrite.h"

namespace tinyfuse {

struct Quantized {
  NodeId values;         // i8[columns, depth]
  NodeId column_scales;  // f32[columns]
  NodeId depth_scales;   // f32[depth]
};

// Adds the work to the weight graph. `by_column` is [columns, depth].
Quantized quantize(Builder& work, NodeId by_column);

// The product that `matmul` stands for, from weight nodes that hold the parts.
NodeId multiply_quantized(Builder& out, Node matmul, const Quantized& weight);

// Which nodes reach an output with no matmul or attention after them.
std::vector<bool> find_heads(const Graph& graph);

// The weight behind a node that only converts one from i8, or else the node itself.
NodeId behind_dequantizing(const Graph& graph, NodeId id);

}  // namespace tinyfuse
