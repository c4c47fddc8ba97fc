// What graph passes are written with: a builder that simplifies, and a copy that they can amend.
#pragma once

#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/builder.h"

namespace tinyfuse {

// Builds a new graph from an old one, a node at a time.
class Rewriter : public Builder {
 public:
  explicit Rewriter(const Graph& source) : source_(source), new_ids_(source.size(), -1) {}

  // Sets each old node's replacement to replace(id), in order. Nodes that it adds take the old
  // node's names. Returns the new graph, simplified.
  template <class Replace>
  Graph rewrite(Replace&& replace) {
    for (NodeId id = 0; id < source_.size(); ++id) {
      name = source_[id].name;
      source_op = source_[id].source_op;
      new_ids_[id] = replace(id);
    }
    return finish();
  }

  NodeId now(NodeId old) const { return new_ids_[old]; }
  Node with_new_inputs(NodeId old) const;
  NodeId copy(NodeId old) { return add(with_new_inputs(old)); }

 private:
  Graph finish();

  const Graph& source_;
  std::vector<NodeId> new_ids_;
};

// Adds each distinct node once, with constants folded and views merged.
class Simplifier {
 public:
  NodeId add(Node node);
  Builder builder;

 private:
  NodeId add_once(Node node);
  NodeId constant(const Scalar& value, const Node& like);
  NodeId add_view(Node node);
  NodeId add_gather(Node node);
  NodeId add_pointwise(Node node);

  std::unordered_map<std::string, NodeId> known_;
};

// Also drops the nodes that no output needs.
Graph simplify(const Graph& graph);

// The node with new values or bounds for its symbols.
Node substitute(Node node, const Substitution& symbols);
Graph substitute(const Graph& graph, const Substitution& symbols);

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
bool is_elementwise(const Node& node);  // pointwise or a cast
bool is_leaf(const Node& node);         // already in memory
// `last`, the pointwise nodes and casts behind it, and the nodes that those read.
std::set<NodeId> chain_of(const Graph& graph, NodeId last);
// The node's value as an expression of its position, if at most `steps` ops make it from iotas and
// whole numbers, and no type on the way rounds it.
std::optional<Size> exact_integer(const Graph& graph, NodeId id, int steps = 8);
bool varies_along(const Node& node, int axis);  // whether its map depends on that axis
// Whether a view may read an element more than once, as a broadcast does.
bool repeats_elements(const Graph& graph, const Node& view);
// How many neighbours along an axis a view fills from one element, as grouped heads do. It divides
// `heads`, which is the count of that axis's positions that one row of the batch has.
int64_t repeats_along(const Node& node, int axis, int64_t heads);
// Which nodes are known once the weights are: static in shape, and made of no input or state.
std::vector<bool> known_at_load(const Graph& graph);

}  // namespace tinyfuse
