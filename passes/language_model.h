// Recognises a language model, and gives its sizes their bounds.
#pragma once

#include "passes/compile.h"

namespace tinyfuse {

// Its context is the most that the graph and the options allow.
LanguageModel describe_language_model(const Graph& graph, const CompileOptions& options);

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
