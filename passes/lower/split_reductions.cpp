// Makes two reductions of one whose rows are few and long. The first reduces parts of each row, in
// as many blocks as fill the card. The second merges their results, so the order is fixed.
//
// A softmax or a variance sums around a centre that takes a pass of its own. In parts, each sums
// around its own centre while it is in registers, and the merge corrects for that. So rows that are
// too long for registers are split too, and are read once for both.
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

std::optional<Split> split_of(const Graph& graph, const Node& reduce, const Bindings& typical,
                              bool is_centre) {
  constexpr int64_t kLongestAlong = 65536;  // that a block reduces in the time of a launch
  constexpr int64_t kPartAlong = 4096;      // up to twice this, a block loads at once
  constexpr int64_t kLongestAcross = 1024;
  constexpr int64_t kShortestAcross = 128;
  constexpr int64_t kPartAcross = 256;                           // up to this, a team loads at once
  constexpr int64_t kFewAcross = 16384;                          // elements
  constexpr int64_t kRowsAcross = kTypicalMultiprocessors * 32;  // a block takes 32 at least
  const Size& columns = graph[reduce.inputs[0]].shape()[reduce.axis];
  const int64_t length = evaluate(columns, typical);
  if (length <= kLongestAcross) return std::nullopt;
  const int64_t rows = std::max<int64_t>(evaluate(element_count(reduce.shape()), typical), 1);
  const int contiguous = contiguous_axis(graph, reduce.inputs[0]);
  if (contiguous == reduce.axis || rows == 1) {
    // Rows that are longer still should also share out evenly.
    const int64_t enough = (length > 4 * kLongestAlong ? 4 : 1) * kTypicalMultiprocessors;
    if ((rows >= enough && !is_centre) || length <= kLongestAlong) return std::nullopt;
    const int64_t each = divisor_from(columns, kPartAlong, 8);
    return Split{ceil_div(columns, each), each, false, reduce.axis};
  }
  if (rows * length <= kFewAcross) return std::nullopt;
  const int64_t most = length / kShortestAcross;
  // Rows that are no whole vectors are read a value at a time, which suits a loop better.
  const int64_t least = divide_up(length, rows % 2 == 0 ? kPartAcross : kLongestAcross);
  const int64_t parts = divisor_from(
      columns, is_centre ? most + 1 : std::clamp(4 * kRowsAcross / rows, least, most), 1);
  const int parts_axis = contiguous > reduce.axis ? reduce.axis : 0;
  if (columns.constant()) return Split{parts, ceil_div(columns, parts), true, parts_axis};
  // The blocks must follow the size, or a short call would take as many as a typical one.
  const int64_t each = divide_up(length, parts);
  return Split{ceil_div(columns, each), each, true, parts_axis};
}

// sum(exp(x - max(x))) or sum((x - mean(x))^2), along one axis.
struct Centred {
  NodeId first;   // the maximum or the sum of x
  NodeId centre;  // in x's shape
};

std::optional<Centred> as_centred(const Graph& graph, const Node& sum) {
  const Node& term = graph[sum.inputs[0]];
  const bool is_exp = is_pointwise(term, Pointwise::exp);
  const bool is_square = is_pointwise(term, Pointwise::mul) && term.inputs[0] == term.inputs[1];
  if (sum.reduction != Reduction::sum || term.type.dtype != DType::f32 || !(is_exp || is_square))
    return std::nullopt;
  const Node& difference = graph[term.inputs[0]];
  if (!is_pointwise(difference, Pointwise::sub)) return std::nullopt;
  Index row = identity_index(term.shape());
  Element first = behind_views(graph, {difference.inputs[1], row});
  row.erase(row.begin() + sum.axis);
  if (const Node& mean = graph[first.node]; is_square) {
    if (!is_pointwise(mean, Pointwise::div) && !is_pointwise(mean, Pointwise::mul))
      return std::nullopt;
    const Op count = graph[mean.inputs[1]].op;
    if ((count != Op::constant && count != Op::index)) return std::nullopt;
    first = behind_views(graph, {mean.inputs[0], first.index});
  }
  const Node& node = graph[first.node];
  const bool fits = node.op == Op::reduce && node.axis == sum.axis && first.index == row &&
                    node.reduction == (is_exp ? Reduction::max : Reduction::sum) &&
                    node.inputs[0] == difference.inputs[0];
  return fits ? std::optional(Centred{first.node, difference.inputs[1]}) : std::nullopt;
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
  const Scalar identity = identity_for(reduce.reduction, padding.dtype);
  const Size last = out[x].shape()[reduce.axis] - 1;
  const bool is_padded = padding.shape[reduce.axis] != 0;
  if (is_padded && !split.interleaves)
    x = out.concat({x, out.constant(identity, padding)}, reduce.axis);
  Shape shape = reduce.shape();
  shape.insert(shape.begin() + split.parts_axis, split.parts);
  shape.push_back(split.length);
  Index map = identity_index(shape);
  const Size column = split.column(map[split.parts_axis], map.back());
  map.pop_back();
  map.erase(map.begin() + split.parts_axis);
  const bool clamps = is_padded && split.interleaves;
  map.insert(map.begin() + reduce.axis, clamps ? min(column, last) : column);
  const NodeId parts = out.view(x, shape, map);
  if (!clamps) return parts;
  // A thread has few predicates, so its many loads can all be in flight only if none has a guard.
  const TensorType numbers{range_of(column).max > INT32_MAX ? DType::i64 : DType::i32, shape};
  const NodeId is_inside =
      out.pointwise(Pointwise::le, {out.index(column, numbers), out.index(last, numbers)});
  return out.pointwise(Pointwise::where,
                       {is_inside, parts, out.constant(identity, out[parts].type)});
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

// The reduction of each part.
NodeId reduce_parts(Builder& out, Reduction reduction, NodeId parts) {
  const NodeId partial = out.reduce(reduction, parts, out[parts].type.rank() - 1);
  out.graph.nodes[partial].remark =
      "Its rows are cut into parts, whose results the next kernel merges.";
  return partial;
}

NodeId add_in_two_steps(Builder& out, const Node& reduce, const Split& split) {
  const NodeId parts = cut_into_parts(out, reduce, split);
  if (reduce.reduction == Reduction::argmax) return merge_argmax(out, parts, split);
  const NodeId partial = reduce_parts(out, reduce.reduction, parts);
  return out.cast(out.reduce(reduce.reduction, partial, split.parts_axis), reduce.type.dtype);
}

// `first` is the reduction that gives the centre.
NodeId add_centred(Builder& out, const Node& first, NodeId centre, const Split& split) {
  using enum Pointwise;
  const NodeId parts = cut_into_parts(out, first, split);
  const NodeId partial = reduce_parts(out, first.reduction, parts);
  const TensorType of_parts = out[parts].type;
  const TensorType type = out[partial].type;
  const auto apply = [&](Pointwise function, NodeId a, NodeId b) {
    return out.pointwise(function, {a, b});
  };
  const auto around = [&](NodeId own) {
    return apply(sub, parts, spread(out, own, of_parts.shape, type.rank()));
  };
  const auto sum_of = [&](NodeId terms) { return reduce_parts(out, Reduction::sum, terms); };
  Index row = identity_index(type.shape);
  const Size part = row[split.parts_axis];
  row.erase(row.begin() + split.parts_axis);
  row.insert(row.begin() + first.axis, 0);
  const NodeId of_row = out.view(centre, type.shape, row);

  if (first.reduction == Reduction::max) {
    const NodeId is_masked = apply(eq, partial, out.constant(double{-INFINITY}, type));
    const NodeId own = out.pointwise(where, {is_masked, out.constant(0.0, type), partial});
    const NodeId sum = sum_of(out.pointwise(exp, {around(own)}));
    const NodeId weight = out.pointwise(exp, {apply(sub, partial, of_row)});
    return out.reduce(Reduction::sum, apply(mul, sum, weight), split.parts_axis);
  }
  const Size columns = out[first.inputs[0]].shape()[first.axis];
  const bool is_whole = split.parts * split.length == columns;
  const Size own_columns = is_whole ? split.length
                           : split.interleaves
                               ? ceil_div(columns - part, split.parts)
                               : tinyfuse::min(split.length, columns - part * split.length);
  const NodeId count = out.index(own_columns, type);
  const NodeId own = apply(div, partial, out.index(tinyfuse::max(own_columns, 1), type));
  NodeId offsets = around(own);
  if (!is_whole) {
    const TensorType numbers{DType::i64, of_parts.shape};
    const NodeId is_inside = apply(lt, out.index(identity_index(of_parts.shape).back(), numbers),
                                   out.index(own_columns, numbers));
    offsets = out.pointwise(where, {is_inside, offsets, out.constant(0.0, of_parts)});
  }
  // This is the merge of Chan, Golub and LeVeque. The offsets sum to what rounding took from `own`.
  const NodeId squares = sum_of(apply(mul, offsets, offsets));
  const NodeId lost = sum_of(offsets);
  const NodeId twice_lost = apply(add, lost, lost);
  for (const NodeId id : {lost, twice_lost}) out.graph.nodes[id].remark = kResidueRemark;
  const NodeId shift = apply(sub, own, of_row);
  const NodeId correction = apply(mul, shift, apply(add, apply(mul, count, shift), twice_lost));
  return out.reduce(Reduction::sum, apply(add, squares, correction), split.parts_axis);
}

Graph split_once(const Graph& graph, const Bindings& typical) {
  std::vector<bool> from_reduction(graph.size());  // through pointwise work and views
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    from_reduction[id] =
        node.op == Op::reduce ||
        ((is_elementwise(node) || node.op == Op::view) &&
         std::ranges::any_of(node.inputs, [&](NodeId x) -> bool { return from_reduction[x]; }));
  }
  std::map<NodeId, Centred> centred;
  std::set<NodeId> centres;
  for (const NodeId id : nodes_of(graph, Op::reduce)) {
    if (const auto found = as_centred(graph, graph[id])) {
      centred.emplace(id, *found);
      // Values that take a reduction of their own are best kept in its kernel.
      if (!from_reduction[graph[found->first].inputs[0]]) centres.insert(found->first);
    }
  }
  std::map<NodeId, Split> splits;
  for (const NodeId id : nodes_of(graph, Op::reduce)) {
    const NodeId first = centred.contains(id) ? centred.at(id).first : id;
    if (const auto split = split_of(graph, graph[first], typical, centres.contains(first)))
      splits.emplace(id, *split);
  }
  if (splits.empty()) return graph;
  Rewriter out(graph);
  return out.rewrite([&](NodeId id) {
    if (!splits.contains(id)) return out.copy(id);
    if (!centred.contains(id)) return add_in_two_steps(out, out.with_new_inputs(id), splits.at(id));
    const auto& [first, centre] = centred.at(id);
    return add_centred(out, out.with_new_inputs(first), out.now(centre), splits.at(id));
  });
}

}  // namespace

// The parts may be so many that their merge is split in its turn.
Graph split_reductions(const Graph& graph, const Bindings& typical) {
  Graph once = split_once(graph, typical);
  return once.size() == graph.size() ? once : split_once(once, typical);
}

}  // namespace tinyfuse
