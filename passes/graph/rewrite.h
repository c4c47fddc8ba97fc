// Gives graph passes their tools: a builder that simplifies, and a copy that they can amend.
#pragma once

#include <set>
#include <vector>

#include "ir/builder.h"
#include "passes/graph/queries.h"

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
  Simplifier() = default;
  Simplifier(const Simplifier&) = delete;
  Simplifier& operator=(const Simplifier&) = delete;

  NodeId add(Node node);
  Builder builder;

 private:
  struct ByValue {
    const Graph* graph;
    bool operator()(NodeId a, NodeId b) const;
  };

  NodeId add_once(Node node);
  NodeId constant(const Scalar& value, const Node& like);
  NodeId add_view(Node node);
  NodeId add_gather(Node node);
  NodeId add_pointwise(Node node);

  std::set<NodeId, ByValue> known_{ByValue{&builder.graph}};
};

// Also drops the nodes that no output needs.
Graph simplify(Graph graph);

// The node with new values or bounds for its symbols.
Node substitute(Node node, const Substitution& symbols);
Graph substitute(Graph graph, const Substitution& symbols);

// x, which lacks one axis of `shape`, repeated along that axis.
NodeId spread(Builder& out, NodeId x, const Shape& shape, int axis);
NodeId swap_last_axes(Builder& out, NodeId x);

}  // namespace tinyfuse
