// Finds the tensors that stand for a quantized weight in a checkpoint.
#pragma once

#include "runtime/weights/checkpoint.h"
#include "runtime/weights/quantization_config.h"

namespace tinyfuse {

// A tensor whose load() gives the weight `name`, if the checkpoint has quantized that. `shape` is a
// matrix's: [outputs, inputs], or the reverse if it `is_transposed`. Throws an Error for a part
// that is missing or does not fit. Of the values, it reads only zero points and g_idx.
std::optional<StoredTensor> find_quantized(const Checkpoint& checkpoint,
                                           const QuantizationConfig& config,
                                           const std::string& name,
                                           const std::vector<int64_t>& shape, bool is_transposed);

// The names that the parts of the weight `name` may have.
Names part_names(const QuantizationConfig& config, const std::string& name);

// Whether a tensor serves only to round activations or the KV cache, which tinyfuse does not do.
bool is_activation_scale(const QuantizationConfig& config, std::string_view name);

}  // namespace tinyfuse
