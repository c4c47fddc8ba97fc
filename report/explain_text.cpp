// Prints the report for a terminal: two tables, then a paragraph for each kernel.
#include <fmt/ranges.h>

#include "report/explain.h"
#include "report/wording.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

std::string describe(const Report& report, const Entry& entry) {
  const Launch& launch = *entry.launch;
  std::string text = fmt::format("\n{}, in {}\n", printable(launch.name), entry.kernel->name);
  const auto add = [&](const char* label, const std::string& words) {
    if (!words.empty()) text += fmt::format("  {:<10}{}\n", label, printable(words));
  };
  add("boundary", launch.boundary);
  for (const ComputedNode& node : launch.nodes)
    add(&node == launch.nodes.data() ? "computes" : "", to_string(node));
  add(entry.stages.empty() ? "on" : "runs", launch.operands);
  if (!entry.stages.empty()) add("with", entry.kernel->schedule);
  add("shape", shape_of(report, entry));
  for (const std::string& note : launch.notes) add("note", note);
  return text;
}

}  // namespace

std::string explain_as_text(const Report& report) {
  const std::vector<Entry> groups = group_equal(report.parts()).groups;
  std::string text = fmt::format(
      "{}\n\n{}\n{}\n{}\n", heading_of(report), format_table(table_of_groups(report, groups)),
      format_table(table_of_levels(report)), fmt::join(legend_of(report), "\n"));
  if (report.program().role == Role::decode) {
    text += fmt::format("\nschedule: {} ({})\n", name_of(report.program().schedule),
                        choice_of_schedule(report));
  }
  for (const std::string& note : report.notes) text += "\n" + printable(note) + "\n";
  if (report.is_staged()) text += describe(report, report.launches[0]);
  for (const Entry& group : groups) text += describe(report, group);
  return text;
}

}  // namespace tinyfuse
