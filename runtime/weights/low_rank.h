// Adds a LoRA's product of two thin matrices to a stored weight, as that is loaded.
#pragma once

#include "runtime/weights/safetensors.h"

namespace tinyfuse {

// The weight gains scale * b * a, or the transpose of that.
struct LowRankUpdate {
  StoredTensor a;  // [rank, inputs]
  StoredTensor b;  // [outputs, rank]
  double scale = 1;
  bool is_transposed = false;  // so the weight is [inputs, outputs]

  Tensor added_to(const Tensor& weight) const;  // in f32
  std::string hash() const;
};

}  // namespace tinyfuse
