// Writes the logits that a matcher has found as pointwise work on a `scores` node.
#pragma once

#include <map>

#include "passes/graph/pair_walker.h"
#include "passes/graph/rewrite.h"

namespace tinyfuse {

inline constexpr int kDeepestMask = 256;  // in ops

// Which nodes come from an iota through pointwise work, and so may be part of a positional mask.
std::vector<bool> positional_nodes(const Graph& graph);

class LogitsWriter {
 public:
  LogitsWriter(const Graph& graph, Rewriter& out, const std::vector<bool>& positional,
               const Logits& found)
      : graph_(graph), out_(out), positional_(positional), found_(found) {}

  // Gives an element, and each value that it is made of, the one shape [..., queries, keys].
  NodeId expand(Element element, int depth = 0);

 protected:
  const Graph& graph_;
  Rewriter& out_;

 private:
  NodeId in_f32(Node node);
  NodeId scores();
  NodeId factor(Side side, double& scale);

  const std::vector<bool>& positional_;
  const Logits& found_;
  std::map<std::pair<NodeId, Index>, NodeId> expanded_;
};

}  // namespace tinyfuse
