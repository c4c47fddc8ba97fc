// The inputs are judged before any weight is downloaded, and only their kernels are compiled.
#include "engine/run/run.h"

#include "engine/load/capacity.h"
#include "engine/package/own_files.h"
#include "engine/run/open.h"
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

void run_on_file(const Source& source, const Options& options, const Path& input,
                 const Path& output) {
  refuse_to_replace(source, output);
  refuse_to_replace(input, output, "the file of inputs");
  const CallInputs call = read_call(source, input);
  const auto model = open_model(source, with_capacity_for(options, source, call.sizes),
                                {.generate = false, .run_sizes = call.sizes});
  write_safetensors(output,
                    with_error_context(source.name, [&] { return model->run(call.inputs); }));
}

}  // namespace tinyfuse
