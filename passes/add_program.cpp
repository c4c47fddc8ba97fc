// Puts a scheduled program into the plan, where its new kernels get their names and descriptions.
#include <cmath>

#include "ir/plan/select_program.h"
#include "passes/distinct_kernels.h"
#include "passes/persistent/choose_schedule.h"
#include "passes/persistent/make_persistent.h"
#include "passes/schedule_program.h"
#include "support/format.h"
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
  KernelCode code{kernel.name.text, kernel.kind,         kernel.schedule,  kernel.tier,
                  kernel.threads,   kernel.shared_bytes, kernel.prefers_l1};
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

std::vector<ScheduledProgram> schedule_each_way(ProgramSource source, const CompileOptions& options,
                                                const std::optional<LanguageModel>& model) {
  const auto schedule = [&] { return schedule_program(source, options, model); };
  std::vector<ScheduledProgram> both;
  both.push_back(std::get<ScheduledProgram>(schedule()));
  Program& header = source.header;
  if (header.role != Role::decode) return both;
  header.schedule = DecodeMode::persistent;
  header.name = "persistent " + header.name;
  const auto obstacle = persistent_obstacle(options.target, header.typical.at(step::kBatch));
  auto persistent = obstacle ? *obstacle : schedule();
  if (const auto* why_not = std::get_if<std::string>(&persistent)) {
    both[0].program.reason = *why_not;
  } else {
    both.push_back(std::move(std::get<ScheduledProgram>(persistent)));
    for (ScheduledProgram& each : both)
      each.program.predicted_microseconds = std::llround(
          predict_microseconds(each.program, each.kernels, options.target.card().costs));
    const int64_t launched = both[0].program.predicted_microseconds;
    const int64_t staged = both[1].program.predicted_microseconds;
    both[0].program.reason = both[1].program.reason = fmt::format(
        "with a context of {} on {}, a step is predicted to take {} us in the persistent "
        "kernel and {} us as {} launches",
        header.typical.at(step::kContext), options.target.card().example, staged, launched,
        both[0].kernels.size());
    if (staged <= launched) std::swap(both[0], both[1]);
  }
  return both;
}

}  // namespace tinyfuse
