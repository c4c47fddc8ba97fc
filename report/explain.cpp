// Evaluates a program's predicted figures at given sizes, and lays them out.
#include "report/explain.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "report/table.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

struct Costed {
  const Launch* launch;
  const KernelCode* kernel;
  int64_t bytes;
  int64_t flops;
  int64_t count = 1;
};

std::vector<Costed> costed(const std::vector<Launch>& all, const std::vector<KernelCode>& kernels,
                           const Bindings& sizes) {
  std::vector<Costed> launches;
  for (const Launch& launch : all) {
    if (evaluate(launch.blocks, sizes) <= 0) continue;
    launches.push_back({&launch, &kernels[launch.kernel], evaluate(launch.bytes, sizes),
                        evaluate(launch.flops, sizes)});
  }
  return launches;
}

std::vector<Costed> stages_of(const Costed& launch, const Bindings& sizes) {
  return costed(launch.launch->stages, launch.kernel->bodies, sizes);
}

// Why a decode step has the schedule that it has.
std::string choice_of(const Plan& plan, const Program& program) {
  return (plan.schedule == program.schedule ? "as --schedule asks; " : "") + program.reason;
}

std::vector<Costed> group_equal(const std::vector<Costed>& launches) {
  std::vector<Costed> groups;
  for (const Costed& next : launches) {
    const auto equal = std::find_if(groups.begin(), groups.end(), [&](const Costed& group) {
      return group.launch->kernel == next.launch->kernel && group.launch->ops == next.launch->ops &&
             group.launch->note == next.launch->note && group.bytes == next.bytes &&
             group.flops == next.flops;
    });
    if (equal == groups.end()) {
      groups.push_back(next);
    } else {
      ++equal->count;
    }
  }
  return groups;
}

// Three digits and a decimal prefix, such as "12.6 M".
std::string abbreviate(double value) {
  for (const char* prefix : {"", " k", " M", " G", " T", " P"}) {
    if (value < 999.5) return fmt::format("{:.3g}{}", value, prefix);
    value /= 1000;
  }
  return fmt::format("{:.3g} E", value);
}

std::string heading(const Plan& plan, const Selection& selection) {
  const Program& program = plan.programs[selection.program];
  std::string text = fmt::format("{} on {}", program.name, plan.target.arch());
  if (plan.dtype) text += fmt::format(" in {}", name_of(*plan.dtype));
  if (plan.quantized) text += " with int8 weights";
  for (const auto& [name, value] : selection.sizes) {
    if (name == kMultiprocessors) continue;
    text += fmt::format(", {}={}", name == step::kContext ? "context" : name, value);
  }
  return text;
}

}  // namespace

Selection select_to_explain(const Plan& plan, const Bindings& dims) {
  check_symbol_names(plan, dims);
  const Role role = has_cache(plan) ? Role::prefill : Role::forward;
  // A role's last program is its most general.
  Bindings sizes;
  for (const Program& program : plan.programs) {
    if (program.role == role) sizes = program.typical;
  }
  if (has_cache(plan)) {
    sizes[step::kBatch] = 1;
    sizes[step::kTokens] = plan.language_model.value().capacity;
  }
  for (const auto& [name, value] : dims) sizes[name] = value;
  return has_cache(plan) ? select_step(plan, sizes, 0) : select_forward(plan, sizes);
}

std::string explain_as_text(const Plan& plan, const Selection& selection) {
  const Program& program = plan.programs[selection.program];
  const bool is_staged = program.schedule == Schedule::persistent;
  const char* unit = is_staged ? "stage" : "launch";
  std::vector<Costed> launches = costed(program.launches, plan.kernels, selection.sizes);
  std::vector<Row> rows = {{unit, "times", "kind", "schedule", "bytes", "flops", "ops"}};
  std::string notes;
  if (program.role == Role::decode)
    notes = fmt::format("schedule: {} ({})\n", name_of(program.schedule), choice_of(plan, program));
  if (is_staged) {
    notes += fmt::format("All stages run in one launch of {}: {}.\n", launches[0].kernel->name,
                         launches[0].kernel->schedule);
    launches = stages_of(launches[0], selection.sizes);
  }
  double bytes = 0;
  double flops = 0;
  for (const Costed& group : group_equal(launches)) {
    const Launch& launch = *group.launch;
    const KernelCode& kernel = *group.kernel;
    rows.push_back({launch.name, std::to_string(group.count), kernel.kind, kernel.schedule,
                    abbreviate(static_cast<double>(group.bytes)),
                    abbreviate(static_cast<double>(group.flops)),
                    fmt::format("{}", fmt::join(launch.ops, ", "))});
    if (!launch.note.empty()) notes += fmt::format("{}: {}\n", launch.name, launch.note);
    bytes += static_cast<double>(group.bytes) * static_cast<double>(group.count);
    flops += static_cast<double>(group.flops) * static_cast<double>(group.count);
  }
  rows.push_back(
      {"total", std::to_string(launches.size()), "", "", abbreviate(bytes), abbreviate(flops), ""});
  for (const std::string& note : plan.notes) notes += note + "\n";
  return fmt::format(
      "{}\n\n{}\nBytes and flops are predicted, not measured, and are for one {}.\n{}{}",
      heading(plan, selection), format_table(rows, {1, 4, 5}), unit, notes.empty() ? "" : "\n",
      notes);
}

std::string explain_as_json(const Plan& plan, const Selection& selection) {
  using Json = nlohmann::ordered_json;
  const Program& program = plan.programs[selection.program];
  Json notes = plan.notes;
  const auto describe = [&](const Costed& each) -> Json {
    const Launch& launch = *each.launch;
    if (!launch.note.empty()) notes.push_back(launch.name + ": " + launch.note);
    return {{"name", launch.name},
            {"kind", each.kernel->kind},
            {"ops", launch.ops},
            {"bytes", each.bytes},
            {"flops", each.flops}};
  };
  Json kernels = Json::array();
  for (const Costed& launch : costed(program.launches, plan.kernels, selection.sizes)) {
    kernels.push_back(describe(launch));
    for (const Costed& stage : stages_of(launch, selection.sizes))
      kernels.back()["stages"].push_back(describe(stage));
  }
  Json report = {{"kernels", kernels}, {"notes", notes}};
  if (program.role == Role::decode)
    report["schedule"] = {{"name", name_of(program.schedule)},
                          {"reason", choice_of(plan, program)}};
  return report.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace tinyfuse
