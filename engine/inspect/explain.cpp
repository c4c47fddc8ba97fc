// Builds the report of `explain`: compiles the model as asked, and again for each level of fusion.
#include "engine/inspect/explain.h"

#include <algorithm>

#include "codegen/cuda.h"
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
  Source seeded = source;
  seeded.origins = {.random_weights = true};
  const Program& program = plan.programs[selection.program];
  Executor executor(
      std::make_shared<LoadedPlan>(plan, gpu, Preload{{program.role}, {selection.program}},
                                   prepare_weights(plan, open_weights(seeded)), build_cubins));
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
  std::vector<int> kernels;
  for (const Entry& entry : report.launches) {
    if (std::ranges::count(kernels, entry.launch->kernel) == 0)
      kernels.push_back(entry.launch->kernel);
  }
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

class LevelFinder {
 public:
  LevelFinder(const Source& source, const CompileOptions& chosen, const std::optional<Gpu>& gpu,
              Report& report)
      : source_(source), chosen_(chosen), gpu_(gpu), report_(report) {}

  // One that cannot be had, as for want of memory, leaves a note.
  void add(size_t level) {
    const std::string& name = levels()[level].first;
    try {
      add(name, options_for_level(chosen_, level));
    } catch (const Error& error) {
      report_.notes.push_back(fmt::format("The {} total is incomplete: {}", name, error.what()));
    }
  }

 private:
  void add(const std::string& name, CompileOptions options) {
    const Role role = report_.program().role;
    if (options.disabled == chosen_.disabled &&
        (role != Role::decode || options.schedule == chosen_.schedule)) {
      report_.levels.push_back({name, total_of(report_.launches)});
      report_.levels.back().total.microseconds = report_.microseconds;
      return;
    }
    options.only = choice_of(*report_.plan, report_.selection);
    const Plan plan = build(source_, options).plan;
    const Selection selection = select_call(plan, role, options.only->dims);
    Cost& total =
        report_.levels.emplace_back(Level{name, total_of(entries_of(plan, selection))}).total;
    if (gpu_) total.microseconds = measure(source_, *gpu_, plan, selection);
  }

  const Source& source_;
  const CompileOptions& chosen_;
  const std::optional<Gpu>& gpu_;
  Report& report_;
};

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
  report.selection.sizes[kMultiprocessors] = chosen.multiprocessors;
  if (gpu) report.selection.sizes[kMultiprocessors] = gpu->multiprocessors;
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
  if (gpu) {
    const GpuRates rates = find_rates(*gpu);
    report.roofline = roofline_of(gpu->name, gpu->capability, gpu->multiprocessors, rates.megahertz,
                                  rates.bytes_per_microsecond);
    report.microseconds = measure(source, *gpu, *report.plan, report.selection, &report.launches);
  }
  LevelFinder finder(source, chosen, gpu, report);
  for (size_t level = 0; level < levels().size(); ++level) finder.add(level);
  return report;
}

}  // namespace tinyfuse
