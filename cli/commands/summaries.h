// Summarises compiling, tuning and scoring, for people to read.
#pragma once

#include <string>
#include <vector>

#include "cli/commands/generate_file.h"
#include "cli/commands/passages.h"
#include "engine/tune/tune.h"

namespace tinyfuse::cli {

std::string list_candidates(const std::vector<TunedKernel>& kernels);
std::string summarise(const std::vector<TunedKernel>& kernels);  // completes "tuned: ..."
std::string summarise(const Passages& passages, const Scoring& scoring);

// The kernels for each architecture, and a language model's limits.
std::string summarise(std::span<const Plan> plans);
std::string summarise(const FileSummary& run);

}  // namespace tinyfuse::cli
