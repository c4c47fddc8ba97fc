// Scores runs of tokens: cuts long ones into windows, and makes a request of each.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/generate/shared_scheduler.h"
#include "engine/load/options.h"
#include "engine/load/special_tokens.h"

namespace tinyfuse {

struct Passage {
  std::string place;                   // for messages
  std::optional<std::string> context;  // that `text` continues, and which is not scored
  std::string text;
};

struct Scorable {
  std::vector<int32_t> tokens;
  int64_t first_scored = 1;  // at least 1; those before it are only context
};

Scorable make_scorable(const Passage& passage, const Tokenizer& tokenizer,
                       const SpecialTokens& special, const LanguageModel& language);

// The same from token ids. `context` has those before the ones to score.
Scorable make_scorable(std::vector<int32_t> context, std::span<const int32_t> continuation,
                       const SpecialTokens& special, const LanguageModel& language);

inline int64_t default_stride(int64_t context) { return (context + 1) / 2; }

// Tokens `begin` up to `end` of a run, of which those from `first_scored` on are scored.
struct Window {
  size_t run;
  int64_t begin;
  int64_t first_scored;
  int64_t end;

  int64_t length() const { return end - begin - 1; }  // that the model reads: the last is a target
};

// Windows of `context` tokens, each `stride` after the last, in which every token to be scored is
// scored once.
std::vector<Window> cut_windows(std::span<const Scorable> runs, int64_t context, int64_t stride);

// Gives a score for each run, whose logprob is NaN if its logits are. Every token must be in the
// vocabulary. The replicas take windows from one queue.
std::vector<Score> score_windows(std::span<SharedScheduler* const> replicas,
                                 std::span<const Scorable> runs, std::span<const Window> windows,
                                 const Progress& progress);

}  // namespace tinyfuse
