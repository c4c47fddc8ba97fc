// Reads a checkpoint's quantization_config, for what its tensors cannot say.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/json.h"

namespace tinyfuse {

enum class QuantizationMethod { none, gptq, awq, compressed_tensors, fp8 };

// One way in which a config quantizes modules. Its patterns of module names are not read, since a
// module's tensors show whether it is quantized, and which of the schemes it has.
struct QuantizationScheme {
  static constexpr int64_t kAll = INT64_MAX;

  int bits = 8;
  int64_t block_rows = 1;  // how many outputs share a scale
  int64_t group = kAll;    // and how many inputs
  bool needs_zeros = false;
  bool needs_order = false;  // a g_idx
};

struct QuantizationConfig {
  QuantizationMethod method = QuantizationMethod::none;
  std::vector<QuantizationScheme> schemes;
  bool zeros_are_less_one = false;  // as in GPTQ's first format
};

// `settings` may be null. Throws an Error that names whatever tinyfuse does not follow.
QuantizationConfig read_quantization_config(const Json& settings);

}  // namespace tinyfuse
