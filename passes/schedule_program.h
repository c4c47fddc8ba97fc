// Schedules the graph of one program into kernels and launches, and adds those to a plan.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "passes/compile.h"

namespace tinyfuse {

// A program that is not yet in the plan, and a kernel for each of its launches.
struct ScheduledProgram {
  ProgramSource source;
  Program program;
  std::vector<Kernel> kernels;
  Graph graph;
  std::vector<TileChoice> choices;
};

// Fuses and schedules a graph, and plans its memory. A persistent kernel may not fit, and then this
// says why.
std::variant<ScheduledProgram, std::string> schedule_program(
    const ProgramSource& source, const CompileOptions& options,
    const std::optional<LanguageModel>& model);

// The same in each way that it can run. A decode step gives launches and a persistent kernel, the
// faster first.
std::vector<ScheduledProgram> schedule_each_way(ProgramSource source, const CompileOptions& options,
                                                const std::optional<LanguageModel>& model);

// Equal layers give equal kernels, which are kept once.
void add_program(Compilation& compilation, ScheduledProgram scheduled);

}  // namespace tinyfuse
