// Builds the report of `explain`: compiles the model as asked, and again for each level of fusion.
#include <algorithm>

#include "codegen/cuda.h"
#include "engine/inspect/inspect.h"
#include "engine/load/encodings.h"
#include "engine/package/plan_folder.h"
#include "engine/tune/timer.h"
#include "engine/weights/weights.h"
#include "runtime/cuda/kernel_cache.h"
#include "runtime/cuda/nvrtc.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// Each level has the passes of the one before it, and these.
const std::vector<std::pair<std::string, std::set<std::string>>>& levels() {
  static const std::vector<std::pair<std::string, std::set<std::string>>> all = {
      {"unfused", {}},
      {"attention fused", {"attention"}},
      {"fully fused", {"fold_norms", "merge", "defer_norms", "fuse", "recompute"}}};
  return all;
}

CompileOptions options_for_level(CompileOptions options, size_t level) {
  const std::set<std::string> given = options.disabled;
  for (size_t i = 0; i < levels().size(); ++i) {
    for (const std::string& pass : levels()[i].second) {
      options.disabled.erase(pass);
      if (i > level) options.disabled.insert(pass);
    }
  }
  // A tile is for a kernel as it was fused, and the persistent kernel is a fusion too.
  if (options.disabled != given) options.tiles = {};
  if (level + 1 < levels().size()) options.schedule = DecodeMode::launches;
  return options;
}

// The call's times. With `parts`, they are given to its launches and stages too.
double measure(const Source& source, const Gpu& gpu, const Plan& plan, const Selection& selection,
               std::vector<Entry>* parts = nullptr) {
  const Program& program = plan.programs[selection.program];
  Executor executor(std::make_shared<LoadedPlan>(
      plan, gpu, Preload{{program.role}, {selection.program}},
      prepare_weights(plan, random_weights(source.graph(), encodings_of(source))), build_cubins));
  const Stream& stream = executor.stream();
  const TimedCall call = prepare_call(executor, source.graph(), selection);
  const double whole = median_microseconds(stream, call);
  if (parts != nullptr) {
    const bool is_staged = program.schedule == DecodeMode::persistent;
    const std::vector<double> times =
        is_staged ? time_stages(stream, call) : time_launches(stream, call);
    if (is_staged) parts->front().cost.microseconds = whole;
    for (Entry& entry : is_staged ? parts->front().stages : *parts)
      entry.cost.microseconds = times[entry.index];
  }
  executor.finish();
  return whole;
}

void add_usage(Report& report) {
  const std::vector<int> kernels = kernels_of(report.program());
  try {
    nvrtc_flags(report.plan->target);
  } catch (const Error& error) {
    report.notes.push_back(
        fmt::format("Registers, spills and occupancy are left out: {}", error.what()));
    return;
  }
  const std::vector<std::optional<KernelUsage>> usage = find_usage(*report.plan, kernels);
  for (Entry& entry : report.launches)
    entry.usage = usage[std::ranges::find(kernels, entry.launch->kernel) - kernels.begin()];
}

// A level that cannot be had, as for want of memory, leaves a note.
void add_level(size_t level, const Source& source, const CompileOptions& chosen,
               const std::optional<Gpu>& gpu, Report& report) try {
  const std::string& name = levels()[level].first;
  CompileOptions options = options_for_level(chosen, level);
  const Role role = report.program().role;
  if (options.disabled == chosen.disabled &&
      (role != Role::decode || options.schedule == chosen.schedule)) {
    report.levels.push_back({name, total_of(report.launches)});
    report.levels.back().total.microseconds = report.microseconds;
    return;
  }
  options.only = choice_of(*report.plan, report.selection);
  const Plan plan = build(source, options).plan;
  const Selection selection = select_call(plan, role, options.only->dims);
  report.levels.push_back({name, total_of(entries_of(plan, selection))});
  if (gpu) report.levels.back().total.microseconds = measure(source, *gpu, plan, selection);
} catch (const Error& error) {
  report.notes.push_back(
      fmt::format("The {} total is incomplete: {}", levels()[level].first, error.what()));
}

}  // namespace

Report explain(const Source& source, const Options& given, const CallChoice& call, bool measures) {
  const std::optional<Gpu> gpu =
      measures ? std::optional(require_gpu(given, phrase("[[measure]]"))) : std::nullopt;
  const Options options = with_capacity_for(given, source, call.dims);
  CompileOptions chosen =
      gpu ? compile_options(source, options, gpu) : compile_options(source, options);
  if (!source.plan) chosen.only = call;  // a plan's kernels are all compared, and keep their names
  if (gpu) require_runs_on(chosen.target, *gpu);
  Compilation compilation = build(source, chosen);
  Report report{.model = source.name, .notes = compilation.plan.notes};
  report.selection = select_call(source, compilation, call);
  report.selection.sizes[kMultiprocessors] = gpu ? gpu->multiprocessors : chosen.multiprocessors;
  report.listings = list_cuda(compilation.plan, compilation.kernels, {report.selection.program});
  if (source.plan && !holds_kernels_of(*source.plan, compilation.plan)) {
    report.notes.emplace_back(
        "Another version of tinyfuse compiled this plan. These are the kernels that it would get "
        "if it were compiled again.");
  }
  if (const auto& model = compilation.plan.language_model; model && !model->cache_obstacle.empty())
    report.notes.push_back(fmt::format("There is no KV cache: {}.", model->cache_obstacle));
  report.plan = std::make_shared<const Plan>(std::move(compilation.plan));
  report.launches = entries_of(*report.plan, report.selection);
  add_usage(report);
  for (std::string& note : notes_on_idle_card(report)) report.notes.push_back(std::move(note));
  if (gpu) {
    const GpuRates rates = find_rates(*gpu);
    report.roofline = roofline_of(gpu->name, gpu->capability, gpu->multiprocessors, rates.megahertz,
                                  rates.bytes_per_microsecond);
    report.microseconds = measure(source, *gpu, *report.plan, report.selection, &report.launches);
  }
  for (size_t level = 0; level < levels().size(); ++level)
    add_level(level, source, chosen, gpu, report);
  return report;
}

}  // namespace tinyfuse
