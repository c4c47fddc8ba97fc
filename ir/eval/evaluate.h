// Runs a graph on the CPU. On the graph as it was read, this is the oracle for every pass.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "ir/graph.h"
#include "ir/tensor.h"

namespace tinyfuse {

// Gives the tensor of an input, weight or state node, in the node's own type. A cache_write
// changes a state's tensor in place.
using LeafSource = std::function<Tensor(const Node&)>;

// The graph's outputs, by name. Each node's result is rounded to its type. Throws an Error that
// names the node if a position is out of range.
Tensors evaluate(const Graph& graph, const Bindings& sizes, const LeafSource& leaves);

// The same for outputs that share an axis, along which the end of the graph is computed a slice at
// a time. That way a language model's scores need only a few tokens' logits at once.
Tensors evaluate_in_slices(const Graph& graph, const Bindings& sizes, const LeafSource& leaves,
                           int axis);

// The values of `wanted`, computing only what they need. Nodes in `known` are taken as given.
std::vector<Tensor> evaluate_nodes(const Graph& graph, const Bindings& sizes,
                                   const LeafSource& leaves, const std::vector<NodeId>& wanted,
                                   const std::map<NodeId, Tensor>& known = {});

}  // namespace tinyfuse
