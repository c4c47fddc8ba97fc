// Recognises a language model, and gives its sizes their bounds.
#pragma once

#include <optional>

#include "ir/plan/step.h"

namespace tinyfuse {

// The most tokens that the symbol's bound, the requirements and the tables of positions allow.
int64_t longest_prompt(const Graph& graph, const Size& tokens);

// A graph with one integer [batch, tokens] input and an output named `logits`.
bool is_language_model(const Graph& graph);

// Without `max_context`, its context is the most that the graph allows.
LanguageModel describe_language_model(const Graph& graph, int64_t max_batch,
                                      std::optional<int64_t> max_context);

// The graph with its symbols bounded by so many rows and the model's capacity.
Graph with_bounds(const Graph& graph, const LanguageModel& model, int64_t rows);

// The batch of the graph itself in a packed step, which is 1. It stays a symbol until the work on
// weights has been hoisted, so that the same is hoisted from every graph.
inline constexpr const char* kOneRow = "$one";

struct StepKind {
  bool is_packed = false;
  bool scores = false;        // it keeps step::kScored tokens' logits, and not one for each row
  bool makes_tables = false;  // of work on positions alone, to be hoisted
  bool has_fp8_cache = false;
};

// The graph of a step, which gives logits through a KV cache, and that cache's part of `model`. If
// the cache cannot be derived there is no graph, and the model's `cache_obstacle` says why.
std::optional<Graph> derive_step(Graph graph, const TensorType& ids, const StepKind& kind,
                                 LanguageModel& model);

std::string usual_nan_cause(bool has_f16);  // a sentence, with the way out
// Why such a graph may give NaN, for LanguageModel::nan_causes.
std::string explain_nan(const Graph& graph);

// The graph of a score program, which reduces the vocabulary `part` columns at a time. It takes a
// step that scores or, if there is no cache, the model's own graph.
Graph derive_scoring(Graph graph, const LanguageModel& model, int64_t part, bool finds_best);

}  // namespace tinyfuse
