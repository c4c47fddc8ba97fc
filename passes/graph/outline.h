// Outlines the source graph as its author wrote it, so that a launch can be described in its terms.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/plan/plan.h"

namespace tinyfuse {

// For each matmul that stands for several, their names.
using MergedNames = std::map<std::string, std::vector<std::string>>;

class Outline {
 public:
  Outline() = default;
  explicit Outline(const Graph& source);

  // Takes launches whose nodes are as the passes left them. Gives each the source's formula, and
  // adds the source's nodes that passes made part of another, as a softmax is of an attention.
  void account_for(std::vector<Launch>& launches) const;

  MergedNames merged;

 private:
  using Counts = std::map<std::string, int>;

  struct Entry {
    ComputedNode node;
    NodeId last = 0;        // of its primitives
    bool computes = false;  // on the inputs: it is no view, and no work on weights or positions
  };

  std::vector<ComputedNode> as_written(const std::vector<ComputedNode>& nodes) const;
  std::vector<ComputedNode> with_absorbed(const std::vector<ComputedNode>& nodes,
                                          const Counts& launches_of) const;

  std::map<std::string, Entry> entries_;
};

}  // namespace tinyfuse
