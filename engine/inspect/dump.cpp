// Runs the compiler as far as a stage, and prints what it has.
#include <algorithm>

#include "codegen/cuda.h"
#include "engine/inspect/inspect.h"
#include "ir/plan/select_program.h"
#include "runtime/cuda/nvrtc.h"
#include "support/error.h"
#include "support/names.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

constexpr const char* kAllPasses = "passes";

struct Snapshot {
  std::string pass;
  std::string subject;
  std::string text;
};

bool leads_to(const std::string& worked_on, const ProgramSource& program) {
  return worked_on == subject::kGraph || worked_on == subject::kWeights ||
         worked_on == program.origin || worked_on == program.header.name;
}

std::vector<TextFile> files_of(const std::vector<Snapshot>& snapshots) {
  std::vector<TextFile> files;
  files.reserve(snapshots.size());
  for (const auto& [pass, worked_on, text] : snapshots) {
    files.push_back(
        {fmt::format("{:02}-{}-{}.txt", files.size() + 1, identifier_of(worked_on), pass),
         fmt::format("# ---- {}, after {} ----\n{}", worked_on, pass, text)});
  }
  return files;
}

std::vector<TextFile> dump_kernels(const Compilation& compilation, const std::string& stage,
                                   const std::vector<int>& programs, bool only_generated) {
  const Plan& plan = compilation.plan;
  const std::vector<int> kernels = kernels_of(plan, programs);
  if (stage == "fused") {
    std::string text;
    for (const int kernel : kernels)
      text += (text.empty() ? "" : "\n") + to_string(compilation.kernels[kernel]);
    return {{"fused.txt", text}};
  }
  std::vector<TextFile> files(kernels.size());
  parallel_for(files.size(), [&](size_t i) {
    const KernelCode& kernel = plan.kernels[kernels[i]];
    files[i] = stage == "ptx" ? TextFile{kernel.name + ".ptx", compile_to_ptx(kernel, plan.target)}
                              : TextFile{"kernels/" + kernel.name + ".cu", kernel.source, true};
  });
  if (stage == "cuda")
    files.insert(files.begin(),
                 {"kernels.cu", print_cuda(plan, compilation.kernels, programs, only_generated)});
  return files;
}

}  // namespace

std::vector<std::string> dump_stages() {
  std::vector<std::string> stages = {"lowered", "fused", "cuda", "ptx", kAllPasses};
  for (const PassInfo& pass : pass_list()) {
    if (pass.prints) stages.emplace_back(pass.name);
  }
  return stages;
}

std::vector<TextFile> dump(const Source& source, const Options& given, const std::string& stage,
                           const CallChoice& call, bool only_generated) {
  if (only_generated && stage != "cuda") fail("[[generated]] is for [[stage=cuda]]");
  const bool picks_call = call.role || !call.dims.empty();
  if (stage == "lowered" && picks_call)
    fail("[[stage=lowered]] comes before any program, so it takes neither [[program]] nor [[dim]]");
  if (stage == "lowered") return {{"lowered.txt", to_string(source.graph())}};
  const Options options = with_capacity_for(given, source, call.dims);
  CompileOptions chosen = compile_options(source, options);
  if (picks_call && !source.plan) chosen.only = call;
  std::vector<Snapshot> snapshots;
  const auto observe = [&](std::string_view pass, const std::string& worked_on, const auto& print) {
    if (stage == pass || stage == kAllPasses)
      snapshots.push_back({std::string(pass), worked_on, print()});
  };
  const bool shows_kernels = stage == "fused" || stage == "cuda" || stage == "ptx";
  if (!shows_kernels) chosen.observe = observe;
  const Compilation compilation = build(source, chosen, options);
  std::vector<int> programs = all_programs(compilation.plan);
  if (picks_call) {
    programs = {select_call(source, compilation, call).program};
    std::erase_if(snapshots, [&](const Snapshot& snapshot) {
      return !leads_to(snapshot.subject, compilation.sources[programs[0]]);
    });
  }
  if (shows_kernels) return dump_kernels(compilation, stage, programs, only_generated);
  if (snapshots.empty()) {
    fail("{}: the pass {} does not run here. [[stage={}]] shows those that do.", source.name, stage,
         kAllPasses);
  }
  return files_of(snapshots);
}

}  // namespace tinyfuse
