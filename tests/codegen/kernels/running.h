// Compiles a graph and runs its kernels, on the simulator or on a GPU.
#pragma once

#include <set>
#include <string>

#include "codegen/cuda.h"
#include "engine/run/gpu_instance.h"
#include "engine/weights/weights.h"
#include "passes/compile.h"
#include "runtime/cuda/kernel_cache.h"
#include "tests/device_testing.h"
#include "tests/stepping.h"

namespace tinyfuse::testing {

// The tiers that the card has, best first.
inline std::vector<Target> targets_of(const Gpu& gpu) {
  std::vector<Target> targets{make_target(std::to_string(gpu.capability))};
  for (const Tier tier : {Tier::mma, Tier::plain}) {
    if (tier < targets[0].tier) targets.push_back({gpu.capability, tier});
  }
  return targets;
}

// Adds to `reached` each template and tier that the plan uses.
inline GpuInstance load_on(const Gpu& gpu, const Graph& graph, const CompileOptions& options,
                           const LeafSource& weights = {},
                           std::set<std::string>* reached = nullptr) {
  static const Device keeps_the_context(gpu);  // a new one takes longer than most tests
  Compilation compiled = compile(graph, options);
  print_kernels(compiled.plan, compiled.kernels);
  for (const Kernel& kernel : compiled.kernels) {
    if (reached != nullptr)
      reached->insert({kernel.template_function, std::string(name_of(kernel.tier))});
  }
  const WeightSource prepared = prepare_weights(compiled.plan, {weights});
  return GpuInstance(std::make_shared<LoadedPlan>(std::move(compiled.plan), gpu,
                                                  Preload{kEveryRole}, prepared, build_cubins));
}

}  // namespace tinyfuse::testing
