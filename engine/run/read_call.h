// Reads the inputs of a call from a file.
#pragma once

#include "engine/load/source.h"

namespace tinyfuse {

// A caller's tensors, checked against the graph, with a language model's ids in the graph's type.
struct CallInputs {
  Tensors inputs;
  Bindings sizes;  // a language model's include step::kBatch and step::kTokens
};
CallInputs read_call(const Source& source, const Path& safetensors);

}  // namespace tinyfuse
