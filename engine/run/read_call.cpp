// Reads a call's inputs from a safetensors file, and checks them against the graph.
#include "engine/run/read_call.h"

#include "engine/run/instance.h"
#include "passes/lm/language_model.h"
#include "runtime/weights/safetensors.h"
#include "support/error.h"

namespace tinyfuse {

CallInputs read_call(const Source& source, const Path& safetensors) {
  CallInputs call{read_safetensors(safetensors)};
  const std::vector<Declared> declared = inputs_of(source.graph());
  const bool is_language = is_language_model(source.graph());
  with_error_context(safetensors.string(), [&] {
    if (is_language && call.inputs.contains(declared[0].name)) {
      Tensor& ids = call.inputs[declared[0].name];
      ids = convert_ids(ids, declared[0].type.dtype);
    }
    call.sizes = bind_sizes(declared, source.graph().requirements, call.inputs);
  });
  if (is_language) {
    const std::vector<int64_t>& shape = call.inputs[declared[0].name].shape;
    call.sizes.insert({{step::kBatch, shape[0]}, {step::kTokens, shape[1]}});
  }
  return call;
}

}  // namespace tinyfuse
