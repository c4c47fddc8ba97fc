// Choosing the device and the target, and calling the compiler.
#include "engine/build.h"

#include "codegen/cuda.h"
#include "support/error.h"

namespace tinyfuse {

GpuChoice choose_gpu(const Options& options, bool required) {
  if (options.device == DeviceKind::cpu) return {};
  try {
    const Gpu gpu = find_gpu(options.ordinal);
    in_place(gpu.name, [&] { return make_target(std::to_string(gpu.capability)); });
    return {gpu, ""};
  } catch (const Error& error) {
    if (!required && options.device == DeviceKind::automatic) return {std::nullopt, error.what()};
    throw;
  }
}

CompileOptions compile_options(const Source& source, const Options& options,
                               const std::optional<Gpu>& gpu) {
  if (source.plan) {
    CompileOptions saved = source.plan->options;
    saved.schedule = options.schedule.value_or(saved.schedule);
    return saved;
  }
  const std::string arch = options.arch.value_or(gpu ? std::to_string(gpu->capability) : "sm_90a");
  return {make_target(arch, options.tier),
          options.dtype,
          options.max_batch.value_or(1),
          with_context_for(options, source, 1).max_context,
          options.disabled,
          options.schedule.value_or(Schedule::automatic),
          options.quantized};
}

Compilation build(const Source& source, const Options& options, const std::optional<Gpu>& gpu) {
  const CompileOptions chosen = compile_options(source, options, gpu);
  Compilation compilation = in_place(source.name, [&] { return compile(source.graph(), chosen); });
  print_kernels(compilation.plan, compilation.kernels);
  for (const std::string& note : compilation.plan.notes) options.note(note);
  return compilation;
}

Compilation build(const Source& source, const Options& options) {
  const bool has_target = source.plan || options.arch;
  return build(source, options, has_target ? std::nullopt : choose_gpu(options, false).gpu);
}

}  // namespace tinyfuse
