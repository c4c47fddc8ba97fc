// Puts a scheduled program into the plan, where its new kernels get their names and descriptions.
#include "ir/plan/select_program.h"
#include "passes/distinct_kernels.h"
#include "passes/schedule_program.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

// Says what a kernel computes in its first launch, and a body in its first stage.
void describe(Kernel& kernel, const Launch& launch) {
  kernel.description.push_back(launch.operands);
  for (const ComputedNode& node : launch.nodes) kernel.description.push_back(to_string(node));
  kernel.description.insert(kernel.description.end(), launch.notes.begin(), launch.notes.end());
  std::set<int> described;
  for (const Launch& stage : launch.stages) {
    if (described.insert(stage.kernel).second) describe(kernel.bodies[stage.kernel], stage);
  }
}

// The suffix also keeps a kernel's name from meeting one of CUDA's own.
KernelCode name_and_describe(Kernel& kernel, std::string_view suffix,
                             std::set<std::string>& names) {
  kernel.name.text = claim_name(identifier_of(kernel.name.text) + "_" + std::string(suffix), names);
  KernelCode code{kernel.name.text, kernel.kind,    kernel.schedule,
                  kernel.tier,      kernel.threads, kernel.shared_bytes};
  for (Kernel& body : kernel.bodies)
    code.bodies.push_back(name_and_describe(body, "in_step", names));
  return code;
}

}  // namespace

void add_program(Compilation& compilation, ScheduledProgram scheduled) {
  Program& program = scheduled.program;
  compilation.outline.account_for(program.launches);
  DistinctKernels distinct(compilation.kernels);
  for (size_t i = 0; i < program.launches.size(); ++i) {
    const auto [place, is_new] = distinct.add(std::move(scheduled.kernels[i]));
    program.launches[i].kernel = place;
    if (!is_new) continue;
    Kernel& kernel = compilation.kernels[place];
    describe(kernel, program.launches[i]);
    compilation.plan.kernels.push_back(
        name_and_describe(kernel, name_of(program.role), compilation.kernel_names));
  }
  compilation.plan.programs.push_back(std::move(program));
  compilation.graphs.push_back(std::move(scheduled.graph));
  compilation.sources.push_back(std::move(scheduled.source));
  compilation.choices.push_back(std::move(scheduled.choices));
}

}  // namespace tinyfuse
