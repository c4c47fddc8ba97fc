// Chooses the device and the target, and calls the compiler.
#include "engine/load/build.h"

#include <algorithm>
#include <numeric>

#include "codegen/cuda.h"
#include "engine/load/encodings.h"
#include "engine/load/open_checkpoint.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// A model that was trained in bf16 may have activations beyond f16's range. A card with no bf16
// tensor cores loses nothing by it, since its tier does all arithmetic in f32.
std::optional<DType> choose_dtype(const Source& source, const Options& options) {
  if (options.dtype) return options.dtype;
  // Then `run` and the task share their weights.
  const bool shares_with_task = source.loaded.task && source.loaded.task->gives_outputs;
  if (!shares_with_task && !is_language_model(source.graph())) return std::nullopt;
  if (has_bf16_weights(source)) return DType::bf16;
  return shares_with_task ? std::optional(DType::f16) : std::nullopt;
}

}  // namespace

GpuChoice choose_gpu(const Options& options, bool required) {
  if (options.device == DeviceKind::cpu) return {};
  try {
    const Gpu gpu = find_gpu(options.ordinal);
    with_error_context(gpu.name, [&] { return make_target(std::to_string(gpu.capability)); });
    return {gpu, ""};
  } catch (const Error& error) {
    if (!required && options.device == DeviceKind::automatic) return {std::nullopt, error.what()};
    throw;
  }
}

std::vector<int> ordinals_of(const Options& options) {
  if (!options.replicas) return {options.ordinal};
  std::vector<int> ordinals = *options.replicas;
  with_error_context(phrase("[[devices]]"), [&] {
    if (ordinals.empty()) {
      ordinals.resize(std::max(count_gpus(), 1));
      std::iota(ordinals.begin(), ordinals.end(), 0);
    }
    for (const int ordinal : ordinals) find_gpu(ordinal);
  });
  return ordinals;
}

Gpu require_gpu(const Options& options, const std::string& what) {
  if (options.device == DeviceKind::cpu)
    fail("{} needs a GPU, so it cannot take [[device=cpu]]", what);
  return with_error_context(what + " needs a GPU",
                            [&] { return choose_gpu(options, true).gpu.value(); });
}

CompileOptions compile_options(const Source& source, const Options& options,
                               const std::optional<Gpu>& gpu) {
  const auto with_task = [&](CompileOptions chosen) {
    if (!source.loaded.task) return chosen;
    chosen.task_result = source.loaded.task->result;
    if (!chosen.dtype && has_bf16_weights(source)) chosen.task_dtype = DType::bf16;
    return chosen;
  };
  if (source.plan) {
    CompileOptions saved = with_task(source.plan->options);
    saved.schedule = options.schedule.value_or(saved.schedule);
    return saved;
  }
  const std::string arch = options.arch.value_or(gpu ? std::to_string(gpu->capability) : "sm_90a");
  StoredEncodings encodings = encodings_of(source);  // first, since it may fetch the weights
  return with_task({.target = make_target(arch, options.tier),
                    .dtype = choose_dtype(source, options),
                    .max_batch = options.max_batch.value_or(1),
                    .max_context = with_context_for(options, source, 1).max_context,
                    .disabled = options.disabled,
                    .schedule = options.schedule.value_or(DecodeMode::automatic),
                    .quantize = options.quantize,
                    .has_fp8_cache = options.has_fp8_cache,
                    .encodings = std::move(encodings),
                    .tiles = {options.tiles},
                    .multiprocessors = gpu ? gpu->multiprocessors : kTypicalMultiprocessors,
                    .forward_batch = options.forward_batch,
                    .donated = options.donated});
}

CompileOptions compile_options(const Source& source, const Options& options) {
  const bool has_target = source.plan || options.arch;
  return compile_options(source, options,
                         has_target ? std::nullopt : choose_gpu(options, false).gpu);
}

Selection select_call(const Source& source, const Compilation& compilation,
                      const CallChoice& call) {
  const CallChoice whole = compilation.call.value_or(call);
  return with_error_context(source.name,
                            [&] { return select_call(compilation.plan, whole.role, whole.dims); });
}

Compilation build(const Source& source, const CompileOptions& chosen, const Options& options) {
  Compilation compilation =
      with_error_context(source.name, [&] { return compile(source.graph(), chosen); });
  print_kernels(compilation.plan, compilation.kernels);
  for (const std::string& note : compilation.plan.notes) options.note(note);
  return compilation;
}

}  // namespace tinyfuse
