// Declares the passes that turn a language model's graph into a decode step or a scorer.
#pragma once

#include <string>
#include <variant>

#include "ir/plan/step.h"
#include "passes/graph/graph_passes.h"

namespace tinyfuse {

struct CacheShape {
  StepShape step;
  // Of the tables that work on positions alone becomes: the capacity, so that they can be made once
  // at load, or else the step's context.
  Size table_length;
  bool is_packed = false;  // the graph's one row then holds the tokens of all the step's rows
};

// Turns a language model into one that appends its tokens to a KV cache, and gives their logits.
// Otherwise says which op is in the way.
std::variant<Graph, std::string> derive_cache(const Graph& graph, const CacheShape& cache);

// Makes such a graph keep its cache in FP8, as keys and values that are divided by these. Keys get
// the wider range, since a bias or a norm's gain takes some models' into the hundreds.
inline constexpr double kFp8KeyScale = 16;
inline constexpr double kFp8ValueScale = 4;
Graph narrow_cache(const Graph& step);

// How many keys a query sees, if the attention's band is a sliding window that spares a page of
// such a context, and else 0.
int64_t sliding_window(const Node& attention, int64_t capacity);

// Keeps only `count` positions of the one output's axis 1, and drops the work for others. They are
// the last, or with `packed` sizes those of step::kKept.
Graph keep_last_tokens(const Graph& graph, const Size& count,
                       const std::optional<StepShape>& packed = std::nullopt);
inline constexpr const char* kLastTokensRemark =
    "From here on, only the last tokens are computed: no others' logits are wanted.";

inline bool is_uniform_along(const Node& node, int axis) {
  return (node.op == Op::constant || node.op == Op::view || node.op == Op::index) &&
         !varies_along(node, axis);
}

// The part of a table over the whole capacity that some tokens read. `positions()` gives theirs.
template <class Positions>
NodeId read_table(Builder& out, NodeId table, const Shape& shape, int axis, Positions positions) {
  Index map = identity_index(shape);
  map[axis] = 0;
  if (is_uniform_along(out[table], axis)) return out.view(table, shape, map);
  const NodeId at = positions();
  out.name = out[table].name;
  return out.gather(table, map, {axis}, {at});
}

inline NodeId add_step_input(Builder& out, const char* name, const StepShape& sizes) {
  return out.leaf(Op::input, name, type_of_step_input(name, sizes));
}

// Turns a graph of f32 logits into one from step::kTargets to a score step's outputs. It reduces
// the vocabulary `part` columns at a time.
Graph score_targets(const Graph& graph, int64_t part, bool finds_best);

}  // namespace tinyfuse
