// Scoring passages: tokenizing them, and loading a model with room for their batches.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/generate/score.h"
#include "engine/load/source.h"
#include "engine/load/special_tokens.h"

namespace tinyfuse {

struct Passage {
  std::string place;                   // for messages
  std::optional<std::string> context;  // that `text` continues, and which is not scored
  std::string text;
};

struct Scoring {
  std::vector<Score> scores;             // one for each passage
  std::map<size_t, std::string> errors;  // by passage: why its score is NaN
  int64_t context = 0;
  int64_t stride = 0;
  double seconds = 0;  // of tokenizing and scoring, but not of loading
};

Scorable make_scorable(const Passage& passage, const Tokenizer& tokenizer,
                       const SpecialTokens& special, const LanguageModel& language);

inline int64_t default_stride(int64_t context) { return (context + 1) / 2; }

Scoring score_passages(const Source& source, const Options& options,
                       std::span<const Passage> passages, std::optional<int64_t> stride);

}  // namespace tinyfuse
