// Splits f32 values into three bf16 parts, for codegen/kernels/matmul/matmul_f32.cuh.
#pragma once

#include <vector>

#include "ir/builder.h"
#include "passes/fusion/template.h"

namespace tinyfuse {

// Whether a matmul is in f32, and is worth the pass over its operands that splits them.
bool gains_by_parts(const Problem& matmul);

// The high, middle and low part. x is high + middle / 2^7 + low / 2^14, exactly from 2^-124 up. An
// infinity or a NaN is its own high part, and the others are then NaN.
std::vector<NodeId> split_f32(Builder& out, NodeId x);

// Whether a node is of that work. The low parts are rounding errors, which no oracle can predict.
bool is_f32_split(const Node& node);

}  // namespace tinyfuse
