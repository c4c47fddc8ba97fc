// Unpacks a weight that a checkpoint has quantized into the parts that ir/encoding.h describes.
#pragma once

#include "ir/encoding.h"
#include "runtime/weights/safetensors.h"

namespace tinyfuse {

// How a file holds the codes of N outputs and K inputs. A packed word is an I32 with 8 or 4
// unsigned codes, the first in its lowest bits. G is the number of groups.
enum class Packing {
  none,  // [N, K] of I8 or F8_E4M3. Scales are [N, G], or have a row for each block of outputs.
  rows,  // words [N, K / 8], scales as above, and zero points in words [N / 8, G]
  gptq,  // words [K / 8, N], scales [G, N], and zero points in words [G, N / 8]
  awq,   // words [K, N / 8], each with outputs 0 2 4 6 1 3 5 7; the rest as GPTQ, in that order too
};

struct QuantizedParts {
  Tensor codes;
  Tensor scales;
  std::optional<Tensor> zeros;
  std::optional<Tensor> order;
};

// The values in f32, in the weight's own shape.
Tensor dequantize(const QuantizedParts& parts, const StoredEncoding& encoding);

// The types and shapes of its tensors have been checked. Their values are checked as they are read.
struct QuantizedWeight {
  Packing packing = Packing::none;
  StoredEncoding encoding;  // with no name for the order
  int64_t columns = 0;      // N
  int64_t depth = 0;        // K
  int64_t block_rows = 1;   // how many outputs share a scale
  bool zeros_are_less_one = false;
  StoredTensor stored_codes;
  StoredTensor stored_scales;
  std::optional<StoredTensor> stored_zeros;
  std::vector<int32_t> places;  // the order, or nothing if the groups are in order already

  int64_t groups() const { return (depth + encoding.group - 1) / encoding.group; }
  Tensor codes() const;
  Tensor scales() const;
  Tensor zeros() const;  // only with stored_zeros
  Tensor order() const;
  Tensor values() const;  // in f32
  std::string hash() const;
};

}  // namespace tinyfuse
