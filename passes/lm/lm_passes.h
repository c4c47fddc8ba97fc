// Declares the passes that turn a language model's graph into a decode step or a scorer.
#pragma once

#include <string>
#include <variant>

#include "passes/graph/graph_passes.h"

namespace tinyfuse {

struct CacheShape {
  int64_t slots;
  int64_t capacity;
};

// Turns a language model, whose sizes are the symbols of namespace step, into one that appends its
// tokens to a KV cache and gives their logits. Otherwise says which op is in the way.
std::variant<Graph, std::string> derive_cache(const Graph& graph, const CacheShape& cache);

// Where the same conditions hold, makes work on positions alone a table of `capacity` of them.
Graph tabulate_positions(const Graph& graph, const Shape& ids, int64_t capacity);

// Keeps only the last `count` positions of the one output's axis 1, and drops the work for others.
Graph keep_last_tokens(const Graph& graph, const Size& count);
inline constexpr const char* kLastTokensRemark =
    "From here on, only the last tokens are computed: no others' logits are wanted.";

// Turns a graph of f32 logits into one from scoring::kTargets to kLogprob and kGreedy. It reduces
// the vocabulary `part` columns at a time.
Graph score_targets(const Graph& graph, int64_t part);

}  // namespace tinyfuse
