// Holds what `explain` knows of one call. explain.h lays it out.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/plan/select_program.h"
#include "report/card.h"

namespace tinyfuse {

// Bytes and flops are predicted, with each tensor read or written once.
struct Cost {
  int64_t count = 0;  // of the launches or stages that it adds up
  double bytes = 0;
  double flops = 0;
  std::optional<double> microseconds;  // measured

  double intensity() const { return bytes > 0 ? flops / bytes : 0; }
  Cost each() const;  // the mean of one
  Cost& operator+=(const Cost& other);
};

// A launch, a stage, or a group of equal ones. It points into the report's plan.
struct Entry {
  const Launch* launch;
  const KernelCode* kernel;
  size_t index;  // among its program's launches or its launch's stages
  int64_t blocks;
  Cost cost;
  std::optional<KernelUsage> usage;
  std::vector<Entry> stages;
};

// The same call with more or less fusion.
struct Level {
  std::string name;
  Cost total;  // its time is that of a whole call, whose launches overlap
};

struct Report {
  std::string model;
  std::shared_ptr<const Plan> plan;
  Selection selection;
  std::vector<Entry> launches;
  std::vector<Level> levels;
  std::vector<std::string> notes;
  std::vector<Listing> listings;

  std::optional<Roofline> roofline;    // of the card, if it was measured
  std::optional<double> microseconds;  // of the whole call

  const Program& program() const { return plan->programs[selection.program]; }
  bool is_staged() const { return program().schedule == DecodeMode::persistent; }
  // The launches, or the stages of a persistent one.
  const std::vector<Entry>& parts() const { return is_staged() ? launches[0].stages : launches; }
};

// Launches with no blocks are left out.
std::vector<Entry> entries_of(const Plan& plan, const Selection& selection);
Cost total_of(const std::vector<Entry>& entries);

// Equal layers, as one entry for each of their launches. It is the first, with the cost of all.
struct Grouping {
  std::vector<Entry> groups;
  std::vector<size_t> group_of;  // for each entry
};
Grouping group_equal(const std::vector<Entry>& entries);

// A note for each launch that moves much memory with too few blocks to fill the card.
std::vector<std::string> notes_on_idle_card(const Report& report);

// The least time that the card could take for the predicted work, over the measured time.
double fraction_of_roofline(const Entry& entry, const Roofline& roofline);

}  // namespace tinyfuse
