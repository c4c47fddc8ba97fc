// Reads a LoRA adapter, as peft's save_pretrained writes it.
#pragma once

#include "engine/load/location.h"
#include "runtime/weights/low_rank.h"

namespace tinyfuse {

inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr const char* kAdapterWeights = "adapter_model.safetensors";

// What an adapter holds for one of the model's weights.
struct WeightChange {
  std::optional<StoredTensor> base;     // the model's own, saved again; tied weights share it
  std::optional<StoredTensor> trained;  // a trained copy, as of modules_to_save
  std::optional<LowRankUpdate> update;  // which goes on top of those
};

struct Adapter {
  Path file;                                    // of its tensors
  std::map<std::string, WeightChange> changes;  // by the weights' names in transformers
};

// Downloads it if need be. Throws an Error for whatever cannot be merged into weights.
Adapter read_adapter(const Location& location);

// The model that its config names.
Location find_base_model(const Location& adapter);

}  // namespace tinyfuse
