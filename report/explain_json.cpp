// Prints the report as JSON. All that was measured is under a key of that name.
#include <cmath>

#include "report/explain.h"
#include "report/wording.h"
#include "support/json.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

Json whole_number(double value) {
  return value < 0x1p63 ? json_of(std::llround(value)) : json_of(value);
}

void add_cost(Json::Object& json, const Cost& cost, Json::Object measured = {}) {
  json.insert(json.end(), {{"bytes", whole_number(cost.bytes)},
                           {"flops", whole_number(cost.flops)},
                           {"intensity", cost.intensity()}});
  if (cost.microseconds) measured.emplace(measured.begin(), "microseconds", *cost.microseconds);
  if (!measured.empty()) json.emplace_back("measured", measured);
}

Json describe_entries(const Report& report, const std::vector<Entry>& entries) {
  const std::vector<size_t> group_of = group_equal(entries).group_of;
  const double total = total_of(entries).microseconds.value_or(0);
  Json::List all;
  for (const Entry& entry : entries) {
    const Launch& launch = *entry.launch;
    const KernelCode& kernel = *entry.kernel;
    const std::optional<KernelUsage>& usage = entry.usage;
    const int capability = report.plan->target.capability;
    Names nodes;
    for (const ComputedNode& node : launch.nodes) nodes.push_back(node.name);
    Json::Object json = {
        {"name", launch.name},
        {"kernel", kernel.name},
        {"group", group_of[all.size()]},
        {"kind", kernel.kind},
        {"ops", launch.ops},
        {"nodes", nodes},
        {"boundary", launch.boundary.empty() ? Json{} : Json{launch.boundary}},
        {"tile", kernel.schedule},
        {"blocks", entry.blocks},
        {"threads", kernel.threads},
        {"shared_bytes", kernel.shared_bytes},
        {"registers", usage ? json_of(usage->registers) : Json{}},
        {"spill_bytes", usage ? json_of(usage->spill_bytes) : Json{}},
        {"occupancy",
         usage ? json_of(occupancy_of(kernel, usage->registers, capability).fraction) : Json{}}};
    Json::Object measured;
    if (report.roofline) {
      measured = {{"share", entry.cost.microseconds.value_or(0) / total},
                  {"roofline", fraction_of_roofline(entry, *report.roofline)}};
    }
    add_cost(json, entry.cost, std::move(measured));
    json.emplace_back("notes", launch.notes);
    if (!entry.stages.empty()) json.emplace_back("stages", describe_entries(report, entry.stages));
    all.push_back({std::move(json)});
  }
  return {std::move(all)};
}

}  // namespace

std::string explain_as_json(const Report& report) {
  const Plan& plan = *report.plan;
  Bindings sizes = report.selection.sizes;
  std::erase_if(sizes, [](const auto& size) { return size.first.starts_with('$'); });
  Json::Object totals;
  for (const auto& [name, total] : report.levels) {
    Json::Object level = {{"launches", total.count}};
    add_cost(level, total);
    totals.emplace_back(identifier_of(name), level);
  }
  Json::Object json = {{"program", name_of(report.program().role)},
                       {"arch", plan.target.arch()},
                       {"dtype", plan.dtype ? json_of(name_of(*plan.dtype)) : Json{}},
                       {"sizes", sizes},
                       {"kernels", describe_entries(report, report.launches)},
                       {"totals", totals},
                       {"predicted", Names{"bytes", "flops", "intensity", "occupancy"}},
                       {"notes", report.notes}};
  if (report.program().role == Role::decode) {
    json.emplace_back("schedule", Json::Object{{"name", name_of(report.program().schedule)},
                                               {"reason", choice_of_schedule(report)}});
  }
  if (const std::optional<Roofline>& roofline = report.roofline) {
    json.emplace_back("measured",
                      Json::Object{{"gpu", roofline->card},
                                   {"microseconds", report.microseconds.value_or(0)},
                                   {"peak_bytes_per_second", 1e6 * roofline->bytes},
                                   {"peak_flops_per_second", 1e6 * roofline->plain_flops},
                                   {"peak_tensor_flops_per_second", 1e6 * roofline->tensor_flops}});
  }
  return to_line({std::move(json)}) + "\n";
}

}  // namespace tinyfuse
