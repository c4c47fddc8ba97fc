// Describes where an operand lies in memory, for the templates that read it there.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "passes/graph/operands.h"

namespace tinyfuse {

// Rows of memory that are each contiguous, and evenly spaced.
struct Strided {
  NodeId source = -1;
  Size row_stride;
  Size start;             // of a matrix; in a cache, within each of its pages
  int64_t page_rows = 0;  // in a cache, the distance between pages, in rows
  Size most_rows;         // a bound on a matrix's rows: the length of the axis that they lie along
  bool is_transposed = false;  // these rows are the operand's columns
  std::vector<NodeId> parts;   // of an f32 operand that is split, each laid out so
  std::vector<NodeId> stack;   // the matrices that hold the rows in turn, if `source` is not all

  // The count and the length of a matrix's rows.
  std::pair<Size, Size> extents(const Graph& graph, const Operand& operand) const {
    const Size rows = operand.rows(graph);
    const Size columns = operand.columns(graph);
    return is_transposed ? std::pair(columns, rows) : std::pair(rows, columns);
  }
  bool is_aligned(int elements) const {
    return provably_multiple(row_stride, elements) && provably_multiple(start, elements);
  }
};

// A view that `is_copy` marks is in memory itself.
std::optional<Strided> as_strided(const Graph& graph, const Operand& operand,
                                  bool transposed = false, const std::vector<bool>& is_copy = {});
// Keys or values that are gathered from a cache. Only attention templates can follow its pages.
std::optional<Strided> as_paged(const Graph& graph, const Operand& operand);

}  // namespace tinyfuse
