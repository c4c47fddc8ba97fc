// Makes two reductions of one whose rows are few and long. The first reduces parts of each row, in
// as many blocks as fill the card. The second merges their results, so the order is fixed.
#include "passes/lower/split_reductions.h"

#include <algorithm>
#include <cmath>

#include "ir/plan/target.h"
#include "passes/graph/rewrite.h"

namespace tinyfuse {
namespace {

// A row as `parts` parts of `length` columns. A part's columns are neighbours or, if the row runs
// across memory, `parts` apart. Either way neighbouring threads read neighbouring addresses.
struct Split {
  Size parts;
  Size length;
  bool interleaves = false;
  int parts_axis = 0;  // among those of the first reduction's result

  Size column(const Size& part, const Size& within) const {
    return interleaves ? within * parts + part : part * length + within;
  }
};

// The least multiple of `unit` from `wanted` up to twice that which divides `size`, or else the
// least of them all.
int64_t divisor_from(const Size& size, int64_t wanted, int64_t unit) {
  wanted = (wanted + unit - 1) / unit * unit;
  const int64_t whole = size.constant().value_or(0);
  for (int64_t each = wanted; each <= std::min(2 * wanted, whole); each += unit) {
    if (whole % each == 0) return each;
  }
  return wanted;
}

std::optional<Split> split_of(const Graph& graph, const Node& reduce, const Bindings& typical) {
  constexpr int64_t kLongestAlong = 65536;  // that a block reduces in the time of a launch
  constexpr int64_t kPartAlong = 4096;      // up to twice this, a block loads at once
  constexpr int64_t kLongestAcross = 1024;
  constexpr int64_t kShortestAcross = 128;
  constexpr int64_t kRowsAcross = kTypicalMultiprocessors * 32;  // a block takes 32 at least
  const Size& columns = graph[reduce.inputs[0]].shape()[reduce.axis];
  const int64_t length = evaluate(columns, typical);
  if (length <= kLongestAcross) return std::nullopt;
  const int64_t rows = std::max<int64_t>(evaluate(element_count(reduce.shape()), typical), 1);
  const int contiguous = contiguous_axis(graph, reduce.inputs[0]);
  if (contiguous == reduce.axis || rows == 1) {
    // Rows that are longer still should also share out evenly.
    const int64_t enough = (length > 4 * kLongestAlong ? 4 : 1) * kTypicalMultiprocessors;
    if (rows >= enough || length <= kLongestAlong) return std::nullopt;
    const int64_t each = divisor_from(columns, kPartAlong, 8);
    return Split{ceil_div(columns, each), each, false, reduce.axis};
  }
  if (rows >= kRowsAcross || rows * length <= kLongestAlong) return std::nullopt;
  const int64_t parts =
      divisor_from(columns, std::min(4 * kRowsAcross / rows, length / kShortestAcross), 1);
  return Split{parts, ceil_div(columns, parts), true, contiguous > reduce.axis ? reduce.axis : 0};
}

Scalar identity_for(Reduction reduction, DType dtype) {
  if (reduction == Reduction::sum) return int64_t{0};
  const bool is_min = reduction == Reduction::min;
  if (is_float(dtype)) return double{is_min ? INFINITY : -INFINITY};
  if (dtype == DType::boolean) return int64_t{is_min ? 1 : 0};
  const int64_t highest = dtype == DType::i32 ? INT32_MAX : INT64_MAX;
  return is_min ? highest : -highest - 1;
}

// The operand with a last axis along each part, and the parts in place of the reduced axis.
NodeId cut_into_parts(Builder& out, const Node& reduce, const Split& split) {
  NodeId x = reduce.inputs[0];
  if (is_half(out[x].type.dtype)) x = out.cast(x, DType::f32);
  TensorType padding = out[x].type;
  padding.shape[reduce.axis] = split.parts * split.length - padding.shape[reduce.axis];
  if (padding.shape[reduce.axis] != 0) {
    x = out.concat({x, out.constant(identity_for(reduce.reduction, padding.dtype), padding)},
                   reduce.axis);
  }
  Shape shape = reduce.shape();
  shape.insert(shape.begin() + split.parts_axis, split.parts);
  shape.push_back(split.length);
  Index map = identity_index(shape);
  const Size column = split.column(map[split.parts_axis], map.back());
  map.pop_back();
  map.erase(map.begin() + split.parts_axis);
  map.insert(map.begin() + reduce.axis, column);
  return out.view(x, shape, map);
}

// The least of the columns that the parts with the row's largest value found. NaN is the largest.
NodeId merge_argmax(Builder& out, NodeId parts, const Split& split) {
  const int last = out[parts].type.rank() - 1;
  const NodeId largest = out.reduce(Reduction::max, parts, last);
  const NodeId within = out.reduce(Reduction::argmax, parts, last);
  const TensorType type = out[within].type;
  const Size part = identity_index(type.shape)[split.parts_axis];
  const NodeId column = out.pointwise(
      Pointwise::add, {out.pointwise(Pointwise::mul, {within, out.index(split.column(0, 1), type)}),
                       out.index(split.column(part, 0), type)});
  const NodeId of_row = spread(out, out.reduce(Reduction::max, largest, split.parts_axis),
                               type.shape, split.parts_axis);
  const NodeId has_it =
      out.pointwise(Pointwise::logical_or, {out.pointwise(Pointwise::eq, {largest, of_row}),
                                            out.pointwise(Pointwise::ne, {largest, largest})});
  const NodeId found =
      out.pointwise(Pointwise::where, {has_it, column, out.constant(INT64_MAX, type)});
  return out.reduce(Reduction::min, found, split.parts_axis);
}

NodeId add_in_two_steps(Builder& out, const Node& reduce, const Split& split) {
  const NodeId parts = cut_into_parts(out, reduce, split);
  if (reduce.reduction == Reduction::argmax) return merge_argmax(out, parts, split);
  const NodeId partial = out.reduce(reduce.reduction, parts, out[parts].type.rank() - 1);
  out.graph.nodes[partial].remark =
      "Its rows are cut into parts, whose results the next kernel merges.";
  return out.cast(out.reduce(reduce.reduction, partial, split.parts_axis), reduce.type.dtype);
}

}  // namespace

Graph split_reductions(const Graph& graph, const Bindings& typical) {
  std::map<NodeId, Split> splits;
  for (const NodeId id : nodes_of(graph, Op::reduce)) {
    if (const auto split = split_of(graph, graph[id], typical)) splits.emplace(id, *split);
  }
  if (splits.empty()) return graph;
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    return splits.contains(id) ? add_in_two_steps(out, out.with_new_inputs(id), splits.at(id))
                               : out.copy(id);
  });
}

}  // namespace tinyfuse
