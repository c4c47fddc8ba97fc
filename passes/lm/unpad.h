// Declares the passes that turn a graph of padded rows into one of packed texts.
#pragma once

#include <optional>
#include <string>

#include "ir/graph.h"

namespace tinyfuse {

// The most tokens that a text may have, which is `asked` if that is given and the graph allows it.
int64_t text_capacity(const Graph& graph, std::optional<int64_t> asked);

// The rows of the shortest table that the ids index, and of that which the token types do.
struct IdBounds {
  int64_t ids = INT32_MAX;
  int64_t types = INT32_MAX;
};
IdBounds id_bounds(const Graph& graph);

// The graph with only `result` as its output, for rows that have no padding. Its mask is ones, and
// its other inputs and its symbols have the names of ir/plan/texts.h and a step.
Graph without_padding(const Graph& graph, NodeId result, int64_t capacity);

struct Unpadded {
  Graph graph;           // takes the inputs of ir/plan/texts.h
  std::string obstacle;  // if it takes only one text at a time, the op that is in the way
};

// Takes a graph from `without_padding`, and gives each text the result that it would have alone.
// With `makes_tables`, work on positions is done for the whole capacity, so that it can be hoisted.
Unpadded unpad(const Graph& graph, int64_t capacity, bool makes_tables, bool packs);

}  // namespace tinyfuse
