// Splits the start of a matrix into positions times strides, and sorts those onto two axes.
#include "passes/fusion/nest_operand.h"

#include <algorithm>
#include <map>

#include "ir/plan/kernel.h"

namespace tinyfuse {
namespace {

using Strides = std::map<Size, Size>;  // by the position that each multiplies

// Divides term by term, since floor_div does not see through a divisor such as `tokens + 1`.
std::optional<Size> exact_quotient(const Size& size, const Size& divisor) {
  for (const Size::Term& leading : divisor.terms()) {
    const Size by(std::vector{leading});
    Size quotient;
    for (const Size::Term& term : size.terms()) {
      const Size whole(std::vector{term});
      if (const Size part = floor_div(whole, by); part * by == whole) quotient = quotient + part;
    }
    if (quotient * divisor == size) return quotient;
  }
  return std::nullopt;
}

// One axis for all the strides. Its own is at least `least`, and divides theirs.
std::optional<Nesting::Axis> common_axis(const Strides& strides, const Size& least) {
  std::vector<Size> candidates;
  for (const auto& [position, stride] : strides) candidates.push_back(stride);
  candidates.push_back(least);
  for (const Size& candidate : candidates) {
    Nesting::Axis axis{candidate, 0};
    const auto joins = [&](const Strides::value_type& each) {
      const std::optional<Size> steps = exact_quotient(each.second, candidate);
      if (steps) axis.position = axis.position + each.first * *steps;
      return steps && provably_le(0, each.first * *steps);
    };
    if (provably_le(least, candidate) && std::ranges::all_of(strides, joins)) return axis;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Nesting> nest(const Strided& matrices, const Size& rows, const Size& columns,
                            bool may_shift) {
  const Size& start = matrices.start;
  const Size& row_stride = matrices.row_stride;
  Size offset;
  Strides strides;
  for (const Size::Term& term : start.terms()) {
    Size position = 1;
    Size stride = term.coefficient;
    for (const auto& factor : term.factors) {
      Size& part = depends_on(size_of(factor), variable::kMatrix) ? position : stride;
      part = part * size_of(factor);
    }
    Size& sum = position == 1 ? offset : strides[position];
    sum = sum + stride;
  }
  Strides within_rows;
  Strides in_rows;
  for (const auto& [position, stride] : strides) {
    const std::optional<Size> whole_rows = exact_quotient(stride, row_stride);
    (whole_rows ? in_rows : within_rows)[position] = whole_rows.value_or(stride);
  }
  const auto inner = common_axis(within_rows, within_rows.empty() ? row_stride : columns);
  auto outer = common_axis(in_rows, rows);
  if (!outer) outer = common_axis(in_rows, matrices.most_rows);
  // The first matrix is within its buffer, even where its start cannot be proved to be.
  const bool is_inside =
      substitute(start, {{variable::kMatrix, 0}}) == offset || provably_le(0, offset);
  if (!inner || !outer || !is_inside) return std::nullopt;
  const std::optional<Size> side_by_side = exact_quotient(row_stride, inner->stride);
  const Nesting::Axis following{outer->stride * row_stride, outer->position};
  if (side_by_side && provably_le(inner->position + 1, *side_by_side))
    return Nesting{offset, *inner, following};
  const Size column = inner->position * inner->stride;
  if (!may_shift || !provably_multiple(columns, 64) || !provably_le(column + columns, row_stride))
    return std::nullopt;
  return Nesting{offset, {row_stride, 0}, following, column};
}

}  // namespace tinyfuse
