// Words the report's tables and sentences. A star marks each figure that is predicted.
#include "report/wording.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "support/error.h"
#include "support/phrases.h"

namespace tinyfuse {
namespace {

std::string three_digits(double value) {
  return value < 999.5 ? fmt::format("{:.3g}", value) : fmt::format("{:.0f}", value);
}

std::string percent(double fraction) {
  return fmt::format("{:.{}f}%", 100 * fraction, fraction < 0.0995 ? 1 : 0);
}

Row joined(Row row, const Row& more) {
  row.insert(row.end(), more.begin(), more.end());
  return row;
}

Row cells_of(const Cost& cost) {
  return {abbreviate(cost.bytes), abbreviate(cost.flops), three_digits(cost.intensity())};
}

Row heads_of_cells() { return {"bytes*", "flops*", "flops/byte*"}; }

std::string time_of(const Cost& cost) {
  return cost.microseconds ? three_digits(*cost.microseconds) : "";
}

}  // namespace

std::string abbreviate(double value, const std::string& unit) {
  std::string prefix;
  for (const char* next : {"k", "M", "G", "T", "P", "E"}) {
    if (value < 999.5) break;
    value /= 1000;
    prefix = next;
  }
  return three_digits(value) + ((prefix + unit).empty() ? "" : " ") + prefix + unit;
}

std::string heading_of(const Report& report) {
  const Plan& plan = *report.plan;
  std::string text = fmt::format("{} on {}", report.program().name, plan.target.arch());
  if (plan.dtype) text += fmt::format(" in {}", name_of(*plan.dtype));
  if (plan.quantize) text += fmt::format(" with {} weights", name_of(*plan.quantize));
  const auto is_fp8_cache = [](const Buffer& buffer) {
    return buffer.storage == Storage::state && buffer.type.dtype == DType::f8;
  };
  if (std::ranges::any_of(report.program().buffers, is_fp8_cache)) text += ", fp8 cache";
  for (const auto& [name, value] : report.selection.sizes) {
    const bool is_scored = name == step::kScored && report.program().role == Role::score;
    if (!name.starts_with('$') || name == step::kContext || is_scored)
      text += fmt::format(", {}={}", name.substr(name.starts_with('$') ? 1 : 0), value);
  }
  return text;
}

Table table_of_groups(const Report& report, const std::vector<Entry>& groups) {
  const Cost total = total_of(groups);
  Table table{.right = {1, 4, 5, 6, 7, 8, 9}};
  const auto add = [&](Row start, const Row& predicted, const Row& measured) {
    table.rows.push_back(
        joined(joined(std::move(start), predicted), report.roofline ? measured : Row()));
  };
  add({report.is_staged() ? "each stage" : "each launch", "count", "kind", "tile"},
      heads_of_cells(), {"us", "share", "roofline"});
  for (const Entry& group : groups) {
    Row measured;
    if (report.roofline) {
      measured = {time_of(group.cost.each()),
                  percent(group.cost.microseconds.value_or(0) / total.microseconds.value_or(1)),
                  percent(fraction_of_roofline(group, *report.roofline))};
    }
    add({group.launch->name, std::to_string(group.cost.count), group.kernel->kind,
         group.kernel->schedule},
        cells_of(group.cost.each()), measured);
  }
  add({"total", std::to_string(total.count), "", ""}, cells_of(total), {time_of(total), "", ""});
  return table;
}

Table table_of_levels(const Report& report) {
  Table table{{joined({"fusion", "launches"}, heads_of_cells())}, {1, 2, 3, 4, 5}};
  if (report.roofline) table.rows[0].emplace_back("us");
  for (const auto& [name, total] : report.levels) {
    table.rows.push_back(joined({name, std::to_string(total.count)}, cells_of(total)));
    if (report.roofline) table.rows.back().push_back(time_of(total));
  }
  return table;
}

std::vector<std::string> legend_of(const Report& report) {
  std::vector<std::string> lines = {
      "* is predicted, not measured: a kernel is taken to move each of its tensors through HBM "
      "once."};
  if (!report.roofline) return lines;
  const Roofline& roofline = *report.roofline;
  lines.push_back(fmt::format(
      "Times are measured on {}, with random weights and inputs. A whole call takes {} us.",
      roofline.card, three_digits(report.microseconds.value_or(0))));
  lines.emplace_back(report.is_staged()
                         ? "A stage's time runs from the end of the stage before it."
                         : "A launch is timed between two events, with no overlap, so their total "
                           "is more than that.");
  lines.push_back(fmt::format("The roofline is {} and {}, or {} without tensor cores.",
                              abbreviate(1e6 * roofline.bytes, "B/s"),
                              abbreviate(1e6 * roofline.tensor_flops, "FLOP/s"),
                              abbreviate(1e6 * roofline.plain_flops, "FLOP/s")));
  return lines;
}

std::string choice_of_schedule(const Report& report) {
  const Program& program = report.program();
  return (report.plan->schedule == program.schedule ? phrase("as [[schedule]] asks; ") : "") +
         program.reason;
}

std::string shape_of(const Report& report, const Entry& entry) {
  const KernelCode& kernel = *entry.kernel;
  std::string text =
      fmt::format("{} of {} threads, {} of shared memory", counted(entry.blocks, "block"),
                  kernel.threads, abbreviate(kernel.shared_bytes, "B"));
  if (!entry.usage) return text;
  const auto [registers, spill_bytes] = *entry.usage;
  const Occupancy occupancy = occupancy_of(kernel, registers, report.plan->target.capability);
  return text +
         fmt::format(", {} registers, {}, occupancy* {}", registers,
                     spill_bytes > 0 ? fmt::format("{} B spilled", spill_bytes) : "no spills",
                     percent(occupancy.fraction));
}

}  // namespace tinyfuse
