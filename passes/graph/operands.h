// Describes the operands of matmuls and attention, as templates see them.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace tinyfuse {

// An operand as a batch of matrices whose rows run along its last axis, or with `transposed` along
// the axis before that. Its first `batch_axes` axes count the matrices, and the rest the rows.
struct Operand {
  NodeId node;
  int batch_axes;
  bool transposed = false;
  // For the queries of a packed attention, and all that is shaped like them: how many sequences.
  // Each then has matrices of its own, though all lie in the same memory. If the rows are as many,
  // each matrix is one of them. Otherwise it is all of them, and the template keeps to its own.
  std::optional<Size> sequences;

  Operand of(NodeId other) const { return {other, batch_axes, transposed, sequences}; }
  bool is_ragged(const Graph& graph) const;  // packed, with any number of rows in a sequence
  Shape batch_shape(const Graph& graph) const;
  Size rows(const Graph& graph) const;
  Size columns(const Graph& graph) const;
  Index index(const Graph& graph, const Size& matrix, const Size& row, const Size& column) const;
  auto operator<=>(const Operand&) const = default;
};

// The operands of a matmul as left and right, or of an attention as queries, keys and values. Its
// backward pass has the incoming gradient before the values, and may do without those.
std::vector<Operand> operands_of(const Graph& graph, NodeId id);

}  // namespace tinyfuse
