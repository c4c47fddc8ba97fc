// Makes the tensors that a language model's programs take.
#pragma once

#include <span>

#include "ir/plan/step.h"
#include "ir/tensor.h"

namespace tinyfuse {

// An i32 tensor that holds a copy of the values.
Tensor make_ids(std::span<const int32_t> values, std::vector<int64_t> shape);

// Converts between i32 and i64 ids. Throws an Error if one does not fit.
Tensor convert_ids(const Tensor& ids, DType to);

// Each input in the table of ir/plan/step.h.
Tensors step_tensors(std::span<const StepRow> rows, const Bindings& sizes);

}  // namespace tinyfuse
