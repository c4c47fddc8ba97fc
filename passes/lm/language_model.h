// Recognises a language model, and gives its sizes their bounds.
#pragma once

#include <optional>

#include "ir/plan/plan.h"

namespace tinyfuse {

// A graph with one integer [batch, tokens] input and an output named `logits`.
bool is_language_model(const Graph& graph);

// Without `max_context`, its context is the most that the graph allows.
LanguageModel describe_language_model(const Graph& graph, int64_t max_batch,
                                      std::optional<int64_t> max_context);

// The graph with its symbols bounded by the model's batch and capacity.
Graph with_bounds(const Graph& graph, const LanguageModel& model);

// The graph of one step: the logits of the last new token, through a KV cache. If the cache cannot
// be derived there is none, and the model's `cache_obstacle` says why.
std::optional<Graph> derive_step(Graph graph, const TensorType& ids, LanguageModel& model);

// Why such a graph may give NaN, for LanguageModel::nan_causes.
std::string explain_nan(const Graph& graph);

// The graph of a score program, which reduces the vocabulary `part` columns at a time. It
// comes after derive_step, which tells whether the model is causal.
Graph derive_scoring(Graph graph, const TensorType& ids, const LanguageModel& model, int64_t part);

}  // namespace tinyfuse
