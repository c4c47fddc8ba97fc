// Makes the tensors that a language model's programs take: ids, cache slots and sampling settings.
#pragma once

#include <span>

#include "ir/eval/sampling.h"
#include "ir/tensor.h"

namespace tinyfuse {

// An i32 tensor that holds a copy of the values.
Tensor make_ids(std::span<const int32_t> values, std::vector<int64_t> shape);

// Converts between i32 and i64 ids. Throws an Error if one does not fit.
Tensor convert_ids(const Tensor& ids, DType to);

// The inputs of a step in which row i uses cache slot i, and every row holds `length` tokens.
Tensors step_inputs(const Tensor& ids, int64_t length);

// Adds the inputs of the sampling kernel, with one setting for each row and no token seen yet.
void add_sampling_inputs(Tensors& inputs, std::span<const Sampling> rows, int64_t vocabulary);

}  // namespace tinyfuse
