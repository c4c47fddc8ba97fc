// Defines the step: the one call through which a language model reads tokens into its KV cache.
//
// A step takes rows, each of which adds one or more tokens to a sequence. Prefill, decode, a chunk
// of a long prompt and scoring are all steps. The cache is a pool of pages, and each row lists its
// own. step.cpp has the table of inputs, from which the passes declare them and the host fills
// them.
#pragma once

#include <span>
#include <vector>

#include "ir/plan/plan.h"
#include "ir/sampling.h"

namespace tinyfuse {
namespace step {

inline constexpr int64_t kPageTokens = 64;     // whole tiles of keys, in every attention template
inline constexpr int64_t kMostTokens = 32768;  // in a step, so that its offsets fit in 32 bits
inline constexpr int64_t kMostRepeats = 256;   // of a decode step, without the host
inline constexpr int32_t kNoPage = -1;

// A step's symbols, whatever the graph calls its own.
inline constexpr const char* kBatch = "batch";
inline constexpr const char* kTokens = "tokens";          // of each row, unless they are packed
inline constexpr const char* kPacked = "$packed_tokens";  // of all rows together
inline constexpr const char* kScored = "$scored";         // of those, the ones that need logits
// Any number from the largest length after the step up to the capacity; results are the same.
inline constexpr const char* kContext = "$context";
inline constexpr const char* kPoolPages = "$pool_pages";
inline constexpr const char* kWindowPoolPages = "$window_pool_pages";

// Its i32 inputs.
inline constexpr const char* kIds = "$ids";            // the new tokens, row after row
inline constexpr const char* kLengths = "$lengths";    // of each row: the tokens already cached
inline constexpr const char* kPages = "$pages";        // each row's page table
inline constexpr const char* kSampling = "$sampling";  // each row's Sampling
inline constexpr const char* kWindowPages = "$window_pages";  // as kPages, for a sliding window
// Of each row of a decode step: how many of the rows just before it add the tokens just before its
// own, to the same pages. Such a chain of rows checks guessed tokens. See chains_rows().
inline constexpr const char* kChained = "$chained";
// A packed step has more. The "kept" tokens are those that need logits: a row's last, or last few.
inline constexpr const char* kOffsets = "$offsets";      // where each row starts, and the last ends
inline constexpr const char* kPositions = "$positions";  // of each token, in its sequence
inline constexpr const char* kTokenPages = "$token_pages";  // the page that each token goes to
inline constexpr const char* kTokenWindowPages = "$token_window_pages";
inline constexpr const char* kKept = "$kept";                 // their places among the ids
inline constexpr const char* kKeptOffsets = "$kept_offsets";  // as kOffsets, among the kept
inline constexpr const char* kKeptLengths = "$kept_lengths";  // of each row, before its kept tokens
inline constexpr const char* kTargets = "$targets";  // the tokens that follow them, for scoring

// Prefill and decode end by sampling from kLogits. They write each row's token to kNext, which may
// be the memory of kIds, and to kHistory. Decode also adds 1 to the lengths in place, so it can be
// replayed with no help from the host.
inline constexpr const char* kLogits = "logits";  // output f32: a vector for each row
inline constexpr const char* kNext = "$next";     // output i32[batch]
// Output i64[batch, kMostRepeats], by the token's position modulo that: the token in the low half,
// and its f32 log-probability above.
inline constexpr const char* kHistory = "$history";
// Only a row with a repetition penalty touches these. It marks each new token as seen.
inline constexpr const char* kSeen = "$seen";            // input bool[batch, vocabulary]
inline constexpr const char* kPenalised = "$penalised";  // output f32[batch, vocabulary]

// Scoring ends with these instead, which have an element for each target.
inline constexpr const char* kLogprob = "logprob";  // output f32
inline constexpr const char* kGreedy = "greedy";    // output bool: no token is likelier
// With CompileOptions::finds_best:
inline constexpr const char* kBest =
    "best";  // output i32: the likeliest token, of equals the first
inline constexpr const char* kBestLogprob = "best_logprob";  // output f32

}  // namespace step

inline int64_t pages_for(int64_t tokens) {
  return (tokens + step::kPageTokens - 1) / step::kPageTokens;
}

// Layers with a sliding window keep their pages in a second pool. This has a count for each.
struct PoolPages {
  int64_t whole = 0;
  int64_t window = whole;

  bool grow_to(const PoolPages& least);  // says whether either count rose
  int64_t bytes(const LanguageModel& model) const;
  Bindings symbols() const;
};

struct StepRow {
  std::span<const int32_t> text;   // the sequence, to the end of its new tokens
  int64_t cached = 0;              // the tokens before those
  std::span<const int32_t> pages;  // enough for the text, and for a token from each further repeat
  Sampling sampling;
  std::span<const int32_t> targets;  // for scoring: the token after each of the text's last few
  int64_t owner = 0;                 // unless it is 0, rows with the same one are one sequence
  // In the second pool, with kNoPage for those before the window. If empty, the same as `pages`.
  std::span<const int32_t> window_pages;
  int64_t chained = 0;  // as step::kChained

  std::span<const int32_t> added() const { return text.subspan(cached); }
  int64_t kept() const { return std::max<int64_t>(std::ssize(targets), 1); }
};

struct Step {
  Role role = Role::prefill;  // decode adds one token to each row
  std::span<const StepRow> rows;
  int64_t repeats = 1;  // of a decode step, each on the tokens that the last one sampled
  // Unless it is 0, the step takes the programs for a batch of this size, whatever its rows are. No
  // kernel mixes rows, so a sequence then gets the same bits in any company.
  int64_t fixed_batch = 0;
};

// The sizes that the inputs' shapes are made of.
struct StepShape {
  Size batch;
  Size tokens;  // of all rows together
  Size scored;
  Size context;
};

struct StepInput {
  const char* name;
  bool is_for_decode;  // too
  Shape (*shape)(const StepShape& sizes);
  // Appends a row's part. `words` is what the rows before it gave, from `start` on.
  struct Filling {
    std::vector<int32_t>& words;
    size_t start;
    int64_t first_token;  // the row's, among the ids
    int64_t table_width;
  };
  void (*fill)(const StepRow& row, const Filling& to);
  bool is_for_window = false;  // only
};

std::span<const StepInput> step_inputs();
TensorType type_of_step_input(std::string_view name, const StepShape& sizes);

// Binds every symbol of a step, with the least context.
Bindings sizes_of(std::span<const StepRow> rows, const PoolPages& pools = {});
StepShape step_shape(const Bindings& sizes);

void append_input(const StepInput& input, std::span<const StepRow> rows, const Bindings& sizes,
                  std::vector<int32_t>& words);

}  // namespace tinyfuse
