// Evaluates a program's predicted figures at given sizes, and adds them up.
#include "report/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "report/wording.h"
#include "support/names.h"
#include "support/phrases.h"

namespace tinyfuse {
namespace {

std::vector<Entry> entries_of(const std::vector<Launch>& launches,
                              const std::vector<KernelCode>& kernels, const Bindings& sizes) {
  const auto value = [&](const Size& size) { return static_cast<double>(evaluate(size, sizes)); };
  std::vector<Entry> entries;
  for (size_t i = 0; i < launches.size(); ++i) {
    const Launch& launch = launches[i];
    const KernelCode& kernel = kernels[launch.kernel];
    const int64_t blocks = evaluate(launch.blocks, sizes);
    if (blocks <= 0) continue;
    entries.push_back({&launch, &kernel, i, blocks,
                       Cost{1, value(launch.bytes), value(launch.flops)}, std::nullopt,
                       entries_of(launch.stages, kernel.bodies, sizes)});
  }
  return entries;
}

}  // namespace

Cost Cost::each() const {
  const auto many = static_cast<double>(count);
  return {1, bytes / many, flops / many,
          microseconds ? std::optional(*microseconds / many) : std::nullopt};
}

Cost& Cost::operator+=(const Cost& other) {
  count += other.count;
  bytes += other.bytes;
  flops += other.flops;
  if (other.microseconds) microseconds = microseconds.value_or(0) + *other.microseconds;
  return *this;
}

std::vector<Entry> entries_of(const Plan& plan, const Selection& selection) {
  return entries_of(plan.programs[selection.program].launches, plan.kernels, selection.sizes);
}

Cost total_of(const std::vector<Entry>& entries) {
  Cost total;
  for (const Entry& entry : entries) total += entry.cost;
  return total;
}

Grouping group_equal(const std::vector<Entry>& entries) {
  Grouping grouping;
  std::map<std::tuple<int, std::string, double, double>, size_t> places;
  for (const Entry& entry : entries) {
    const Launch& launch = *entry.launch;
    std::string words = launch.boundary;
    for (const std::string& note : launch.notes) words += note;
    for (const ComputedNode& node : launch.nodes) words += "\n" + without_layer(node.name);
    const auto [place, is_new] = places.try_emplace(
        {launch.kernel, words, entry.cost.bytes, entry.cost.flops}, grouping.groups.size());
    if (is_new) {
      grouping.groups.push_back(entry);
    } else {
      grouping.groups[place->second].cost += entry.cost;
    }
    grouping.group_of.push_back(place->second);
  }
  return grouping;
}

std::vector<std::string> notes_on_idle_card(const Report& report) {
  constexpr double kManyBytes = 10e6;
  const int64_t multiprocessors = report.selection.sizes.at(kMultiprocessors);
  std::vector<std::string> notes;
  for (const Entry& group : group_equal(report.launches).groups) {
    const double bytes = group.cost.each().bytes;
    if (bytes <= kManyBytes || 4 * group.blocks >= multiprocessors) continue;
    notes.push_back(fmt::format(
        "\"{}\" moves {} with {}, so it runs on under a quarter of the card's {} multiprocessors.",
        group.launch->name, abbreviate(bytes, "B"), counted(group.blocks, "block"),
        multiprocessors));
  }
  return notes;
}

double fraction_of_roofline(const Entry& entry, const Roofline& roofline) {
  const Cost& cost = entry.cost;
  const double least =
      std::max(cost.bytes / roofline.bytes, cost.flops / roofline.flops_for(*entry.kernel));
  const double measured = cost.microseconds.value_or(0);
  return measured > 0 ? least / measured : 0;
}

}  // namespace tinyfuse
