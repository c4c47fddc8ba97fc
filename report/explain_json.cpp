// The report for programs. All that was measured is under a key of that name.
#include <cmath>
#include <nlohmann/json.hpp>

#include "report/explain.h"
#include "report/wording.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

using Json = nlohmann::ordered_json;

Json whole_number(double value) { return value < 0x1p63 ? Json(std::llround(value)) : Json(value); }

void add_cost(Json& json, const Cost& cost) {
  json["bytes"] = whole_number(cost.bytes);
  json["flops"] = whole_number(cost.flops);
  json["intensity"] = cost.intensity();
  if (cost.microseconds) json["measured"]["microseconds"] = *cost.microseconds;
}

Json describe(const Report& report, const std::vector<Entry>& entries) {
  const std::vector<size_t> group_of = group_equal(entries).group_of;
  const double total = total_of(entries).microseconds.value_or(0);
  Json all = Json::array();
  for (const Entry& entry : entries) {
    const Launch& launch = *entry.launch;
    const KernelCode& kernel = *entry.kernel;
    Json json = {{"name", launch.name},
                 {"kernel", kernel.name},
                 {"group", group_of[all.size()]},
                 {"kind", kernel.kind},
                 {"ops", launch.ops},
                 {"nodes", Json::array()},
                 {"boundary", nullptr},
                 {"tile", kernel.schedule},
                 {"blocks", entry.blocks},
                 {"threads", kernel.threads},
                 {"shared_bytes", kernel.shared_bytes},
                 {"registers", nullptr},
                 {"spill_bytes", nullptr},
                 {"occupancy", nullptr}};
    for (const ComputedNode& node : launch.nodes) json["nodes"].push_back(node.name);
    if (!launch.boundary.empty()) json["boundary"] = launch.boundary;
    if (entry.usage) {
      json["registers"] = entry.usage->registers;
      json["spill_bytes"] = entry.usage->spill_bytes;
      json["occupancy"] =
          occupancy_of(kernel, entry.usage->registers, report.plan->target.capability).fraction;
    }
    add_cost(json, entry.cost);
    if (report.roofline) {
      json["measured"]["share"] = entry.cost.microseconds.value_or(0) / total;
      json["measured"]["roofline"] = fraction_of_roofline(entry, *report.roofline);
    }
    json["notes"] = launch.notes;
    if (!entry.stages.empty()) json["stages"] = describe(report, entry.stages);
    all.push_back(std::move(json));
  }
  return all;
}

}  // namespace

std::string explain_as_json(const Report& report) {
  const Plan& plan = *report.plan;
  Json sizes = Json::object();
  for (const auto& [name, value] : report.selection.sizes) {
    if (!name.starts_with('$')) sizes[name] = value;
  }
  Json json = {{"program", name_of(report.program().role)},
               {"arch", plan.target.arch()},
               {"dtype", plan.dtype ? Json(name_of(*plan.dtype)) : Json()},
               {"sizes", sizes},
               {"kernels", describe(report, report.launches)},
               {"totals", Json::object()},
               {"predicted", {"bytes", "flops", "intensity", "occupancy"}},
               {"notes", report.notes}};
  for (const auto& [name, total] : report.levels) {
    Json& level = json["totals"][identifier_of(name)] = {{"launches", total.count}};
    add_cost(level, total);
  }
  if (report.program().role == Role::decode) {
    json["schedule"] = {{"name", name_of(report.program().schedule)},
                        {"reason", choice_of_schedule(report)}};
  }
  if (const std::optional<Roofline>& roofline = report.roofline) {
    json["measured"] = {{"gpu", roofline->card},
                        {"microseconds", report.microseconds.value_or(0)},
                        {"peak_bytes_per_second", 1e6 * roofline->bytes},
                        {"peak_flops_per_second", 1e6 * roofline->plain_flops},
                        {"peak_tensor_flops_per_second", 1e6 * roofline->tensor_flops}};
  }
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace tinyfuse
