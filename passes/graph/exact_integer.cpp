// Reads integer arithmetic on iotas back as an expression of the position.
#include <algorithm>
#include <cmath>

#include "passes/graph/queries.h"

namespace tinyfuse {
namespace {

// Of a position and a size of one term, as in the offset of a row, if it cannot wrap.
std::optional<Size> exact_product(const Graph& graph, const Node& node, int steps) {
  const std::optional<Size> position = exact_integer(graph, node.inputs[0], steps);
  const std::optional<Size> factor = exact_integer(graph, node.inputs[1], steps);
  if (!position || !factor || factor->terms().size() > 1) return std::nullopt;
  const auto largest = [](const Size& size) {
    double sum = 0;
    for (const Size::Term& term : size.terms())
      sum += std::fabs(static_cast<double>(term.coefficient));
    const Range range = range_of(size);
    return std::max(sum, static_cast<double>(std::max(range.max, -range.min)));
  };
  const double limit = node.type.dtype == DType::i64 ? 0x1p52 : 0x1p31;
  if (largest(*position) * largest(*factor) >= limit) return std::nullopt;
  return *position * *factor;
}

// Of parts that all lie on the line that the last one does.
std::optional<Size> exact_concat(const Graph& graph, const Node& node, int steps) {
  const std::optional<Size> last = exact_integer(graph, node.inputs.back(), steps);
  if (!last) return std::nullopt;
  Index in_last = identity_index(node.shape());
  const Size last_start = node.shape()[node.axis] - graph[node.inputs.back()].shape()[node.axis];
  in_last[node.axis] = in_last[node.axis] - last_start;
  const Size whole = apply_map(*last, in_last);
  Size start;
  for (const NodeId part : node.inputs) {
    Index in_whole = identity_index(graph[part].shape());
    in_whole[node.axis] = in_whole[node.axis] + start;
    if (exact_integer(graph, part, steps) != apply_map(whole, in_whole)) return std::nullopt;
    start = start + graph[part].shape()[node.axis];
  }
  return whole;
}

// The value that an op would have if its type never rounded.
std::optional<Size> unrounded(const Graph& graph, const Node& node, int steps) {
  const double number = as_double(node.value);
  if (node.op == Op::index) return node.map[0];
  if (node.op == Op::constant && std::fabs(number) < 0x1p28 && number == std::floor(number))
    return static_cast<int64_t>(number);
  if (steps > 0 && is_pointwise(node, Pointwise::mul) && is_integer(node.type.dtype))
    return exact_product(graph, node, steps - 1);
  if (steps > 0 && node.op == Op::concat && node.inputs.size() == 2)
    return exact_concat(graph, node, steps - 1);
  const bool adds = is_pointwise(node, Pointwise::add);
  const bool negates = is_pointwise(node, Pointwise::neg) || is_pointwise(node, Pointwise::sub);
  if (steps == 0 || (node.op != Op::cast && node.op != Op::view && !adds && !negates))
    return std::nullopt;
  Size sum;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const std::optional<Size> operand = exact_integer(graph, node.inputs[i], steps - 1);
    if (!operand) return std::nullopt;
    sum = negates && i + 1 == node.inputs.size() ? sum - *operand : sum + *operand;
  }
  return node.op == Op::view ? apply_map(sum, node.map) : sum;
}

}  // namespace

std::optional<Size> exact_integer(const Graph& graph, NodeId id, int steps) {
  const DType dtype = graph[id].type.dtype;
  std::optional<Size> value = unrounded(graph, graph[id], steps);
  const bool is_bit = dtype == DType::boolean && graph[id].op != Op::cast;
  if (!value || is_integer(dtype) || is_bit) return value;
  const int64_t exact_to = dtype == DType::f32 ? 1 << 24 : 256;
  const Range range = range_of(*value);
  return is_float(dtype) && range.min >= -exact_to && range.max <= exact_to ? value : std::nullopt;
}

}  // namespace tinyfuse
