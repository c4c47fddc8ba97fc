// Scores passages, with a model that is loaded for their batches.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/generate/score.h"
#include "engine/load/source.h"

namespace tinyfuse {

struct Scoring {
  std::vector<Score> scores;             // one for each passage
  std::map<size_t, std::string> errors;  // by passage: why its score is NaN
  int64_t context = 0;
  int64_t stride = 0;
  double seconds = 0;  // of tokenizing and scoring, but not of loading
};

Scoring score_passages(const Source& source, const Options& options,
                       std::span<const Passage> passages, std::optional<int64_t> stride);

}  // namespace tinyfuse
