// Follows an operand through views to the rows of memory that hold it.
#include "passes/fusion/strided.h"

#include "ir/plan/kernel.h"
#include "passes/graph/queries.h"

namespace tinyfuse {

std::optional<Strided> as_paged(const Graph& graph, const Operand& operand) {
  const Node& node = graph[operand.node];
  if (node.op != Op::gather || graph[node.inputs[0]].op != Op::cache_write) return std::nullopt;
  const Size matrix = Size::index(variable::kMatrix, element_count(operand.batch_shape(graph)));
  const Shape& cache = graph[node.inputs[0]].shape();
  return Strided{node.inputs[0], cache.back(),
                 flatten(apply_map(node.map, operand.index(graph, matrix, 0, 0)), cache),
                 range_of(element_count({cache.begin() + 1, cache.end() - 1})).max};
}

std::optional<Strided> as_strided(const Graph& graph, const Operand& operand, bool transposed,
                                  const std::vector<bool>& is_copy) {
  Strided strided{.is_transposed = transposed};
  const auto [rows, columns] = strided.extents(graph, operand);
  const Size matrix = Size::index(variable::kMatrix, element_count(operand.batch_shape(graph)));
  const Size row = Size::index(variable::kRow, rows);
  const Size column = Size::index(variable::kColumn, columns);
  Element element{operand.node, transposed ? operand.index(graph, matrix, column, row)
                                           : operand.index(graph, matrix, row, column)};
  while (graph[element.node].op == Op::view && (is_copy.empty() || !is_copy[element.node]))
    element = source_of(graph, element).value();
  const Shape& stored = graph[element.node].shape();
  const Size offset = flatten(element.index, stored);
  const auto row_stride = row == 0 ? columns : stride_of(offset, variable::kRow);
  if (!row_stride || !provably_le(columns, *row_stride) ||
      depends_on(*row_stride, variable::kMatrix))
    return std::nullopt;
  strided.source = element.node;
  strided.row_stride = *row_stride;
  strided.start = offset - row * *row_stride - column;
  if (depends_on(strided.start, variable::kRow) || depends_on(strided.start, variable::kColumn))
    return std::nullopt;
  strided.most_rows = rows;
  for (size_t axis = 0; axis < stored.size(); ++axis) {
    if (stride_of(element.index[axis], variable::kRow) == Size(1)) strided.most_rows = stored[axis];
  }
  return strided;
}

}  // namespace tinyfuse
