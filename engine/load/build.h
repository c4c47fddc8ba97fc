// Compiles a model into a plan with its CUDA, for the GPU that the options select.
#pragma once

#include <optional>

#include "engine/load/capacity.h"
#include "engine/load/source.h"
#include "runtime/cuda/driver.h"

namespace tinyfuse {

struct GpuChoice {
  std::optional<Gpu> gpu;
  std::string why_not;  // when --device auto found none that it can use
};

// Having no GPU is an Error if one is `required`, or under --device cuda.
GpuChoice choose_gpu(const Options& options, bool required);

// The GPU of each replica. Throws an Error if one is missing.
std::vector<int> ordinals_of(const Options& options);

// Throws an Error that names `what`, a command or an option, if there is no GPU.
Gpu require_gpu(const Options& options, const std::string& what);

// A saved plan keeps its own options. Otherwise the target is --arch, else the GPU's, else sm_90a.
CompileOptions compile_options(const Source& source, const Options& options,
                               const std::optional<Gpu>& gpu);
// The same, for commands that launch nothing and so need no GPU.
CompileOptions compile_options(const Source& source, const Options& options);

// The program and the sizes of a call, whether or not the compilation was for that call alone.
Selection select_call(const Source& source, const Compilation& compilation, const CallChoice& call);

// Runs the passes, prints the kernels, and passes on the plan's notes. It needs no weights.
Compilation build(const Source& source, const CompileOptions& chosen, const Options& options = {});

}  // namespace tinyfuse
