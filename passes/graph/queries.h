// Answers the small questions that passes ask about nodes.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace tinyfuse {

// One element of a node.
struct Element {
  NodeId node;
  Index index;
  bool operator==(const Element&) const = default;
};

// The element that one of a view or a concat is a copy of, if that can be told.
std::optional<Element> source_of(const Graph& graph, const Element& element);
// The same element, named in the first node behind it that is not a view.
Element behind_views(const Graph& graph, Element element);
NodeId behind_views(const Graph& graph, NodeId node);

bool is_pointwise(const Node& node, Pointwise function);
// Whether it is a product with a reciprocal square root, as a norm is before its gain.
bool is_normalised(const Graph& graph, NodeId id);
bool is_output(const Graph& graph, NodeId id);
// `last`, the pointwise nodes and casts behind it, and the nodes that those read.
std::set<NodeId> chain_of(const Graph& graph, NodeId last);
// The node's value as an expression of its position, if at most `steps` ops make it from iotas and
// whole numbers, and no type on the way rounds it.
std::optional<Size> exact_integer(const Graph& graph, NodeId id, int steps = 8);
bool depends_on(const std::vector<Size>& sizes, const std::string& variable);  // any of them
// Whether a view may read an element more than once, as a broadcast does.
bool repeats_elements(const Graph& graph, const Node& view);
// How many neighbours along an axis a view fills from one element, as grouped heads do. It divides
// `heads`, which is the count of that axis's positions that one row of the batch has.
int64_t repeats_along(const Node& node, int axis, int64_t heads);
// How far an offset moves, in either direction, as a variable goes from 0 to `by`. Symbols have the
// given values, or else middling ones.
int64_t step_along(const Size& offset, const std::string& variable, Bindings values = {},
                   int64_t by = 1);
// The axis along which the largest tensor that a node is made from runs in memory.
int contiguous_axis(const Graph& graph, NodeId id);
// Which nodes are known once the weights are: static in shape, and made of no input or state.
std::vector<bool> known_at_load(const Graph& graph);

}  // namespace tinyfuse
