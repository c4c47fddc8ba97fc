// Splits f32 values into three bf16 parts, for codegen/kernels/matmul/matmul_f32.cuh.
//
// The parts hold a value exactly from 2^-124 up, and to 2^-148 below that. Infinities and NaN come
// out as in f32. A weight is split in each call, so that there is still one copy of it.
//
// Attention splits its own operands. Where it stands alone, queries and keys become two f16 parts,
// which hold 22 bits or 2e-9, whichever is coarser, and a value of 4,096 or more sends its rows
// down a slow path. Weights and values become two bf16 parts, which hold 16 bits. That can take a
// language model past its accuracy bound, so a graph with a matmul takes three bf16 parts, which
// hold 24 bits or 2^-134.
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
