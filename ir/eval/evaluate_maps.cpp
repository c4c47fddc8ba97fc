// Evaluates the ops with an index map. An affine map only changes strides; any other is walked.
#include <algorithm>
#include <array>

#include "ir/eval/evaluate_ops.h"
#include "ir/size/size_atoms.h"
#include "support/error.h"

namespace tinyfuse::cpu {
namespace {

// A Size with its symbols bound and its axis variables numbered, which is quick to evaluate.
struct Factor;
struct Product {
  int64_t coefficient;
  std::vector<Factor> factors;
};
using Sum = std::vector<Product>;
struct Factor {
  Atom::Kind kind;
  int axis;  // of an index
  Sum left;
  Sum right;
};

int64_t value_at(const Sum& sum, const Extents& position);

int64_t value_at(const Factor& factor, const Extents& position) {
  if (factor.kind == Atom::Kind::index) return position[factor.axis];
  const int64_t a = value_at(factor.left, position);
  const int64_t b = value_at(factor.right, position);
  if (factor.kind == Atom::Kind::min) return std::min(a, b);
  if (factor.kind == Atom::Kind::max) return std::max(a, b);
  if (b == 0) return 0;
  const int64_t quotient = floor_divide(a, b);
  return factor.kind == Atom::Kind::floor_div ? quotient : a - quotient * b;
}

int64_t value_at(const Sum& sum, const Extents& position) {
  int64_t total = 0;
  for (const Product& product : sum) {
    int64_t term = product.coefficient;
    for (const Factor& factor : product.factors) term *= value_at(factor, position);
    total += term;
  }
  return total;
}

bool uses_axis(const Sum& sum, int axis) {
  for (const Product& product : sum) {
    for (const Factor& factor : product.factors) {
      if (factor.axis == axis) return true;
      if (uses_axis(factor.left, axis) || uses_axis(factor.right, axis)) return true;
    }
  }
  return false;
}

bool is_constant(const Sum& sum) {
  return std::ranges::all_of(sum, [](const Product& product) { return product.factors.empty(); });
}

int axis_of(const Atom& variable, const Extents& shape) {
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (variable.text == axis_name(axis)) return axis;
  }
  internal_error("{} is not an axis of the result", variable.text);
}

Sum bind_symbols(const Size& size, const Bindings& sizes, const Extents& shape) {
  Sum sum;
  for (const Size::Term& term : size.terms()) {
    Product product{term.coefficient, {}};
    for (const auto& atom : term.factors) {
      if (atom->kind == Atom::Kind::symbol) {
        product.coefficient *= evaluate(size_of(atom), sizes);
      } else if (atom->kind == Atom::Kind::index) {
        const int axis = axis_of(*atom, shape);
        if (shape[axis] == 1) product.coefficient = 0;
        product.factors.push_back({atom->kind, axis, {}, {}});
      } else {
        Factor factor{atom->kind, -1, bind_symbols(atom->left, sizes, shape),
                      bind_symbols(atom->right, sizes, shape)};
        if (is_constant(factor.left) && is_constant(factor.right)) {
          product.coefficient *= value_at(factor, {});
        } else {
          product.factors.push_back(std::move(factor));
        }
      }
    }
    if (product.coefficient != 0) sum.push_back(std::move(product));
  }
  return sum;
}

// Takes a position i in `shape` to the offset base + i . strides + irregular(i) + shifts[i].
struct Addressing {
  explicit Addressing(const Extents& extents)
      : shape(extents),
        strides(extents.size(), 0),
        shifts(with_shape(new_array(DType::i64, Extents(extents.size(), 1)), extents)) {}

  void add(Sum sum, int64_t scale) {
    if (scale == 0) return;
    for (Product& product : sum) {
      product.coefficient *= scale;
      if (product.factors.empty()) {
        base += product.coefficient;
      } else if (product.factors.size() == 1 && product.factors[0].kind == Atom::Kind::index) {
        strides[product.factors[0].axis] += product.coefficient;
      } else {
        irregular.push_back(std::move(product));
      }
    }
  }

  Extents shape;
  int64_t base = 0;
  Extents strides;
  Sum irregular;
  Array shifts;  // what the integers of a gather add
  Range allowed{-kUnbounded, kUnbounded};
};

Range reach(int64_t base, const Extents& strides, const Extents& shape) {
  Range range{base, base};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    (strides[axis] < 0 ? range.min : range.max) += strides[axis] * (shape[axis] - 1);
  }
  return range;
}

[[noreturn]] void fail_out_of_range(int64_t position, int axis, const Array& table) {
  fail("position {} is out of range for axis {} of {}", position, axis,
       to_string(TensorType{table.dtype, {table.shape.begin(), table.shape.end()}}));
}

// Checks every position, so that a bad one is found before anything is read or written.
Array shifts_of(const Node& node, const Array& table, std::span<const Array> positions) {
  const std::vector<int>& axes = node.axes;
  const Array shifts = new_array(DType::i64, distinct_shape(positions));
  for (size_t k = 0; k < axes.size(); ++k) {
    const int64_t extent = table.shape[axes[k]];
    const int64_t least = node.from_end ? -extent : 0;
    const std::array arrays{shifts, with_shape(positions[k], shifts.shape)};
    for_each_run(arrays, [&](std::span<const Run> runs, int64_t count) {
      std::array<int64_t, kLongestRun> at;
      load(runs[1], count, at.data());
      auto* shift = reinterpret_cast<int64_t*>(runs[0].first);
      for (int64_t i = 0; i < count; ++i) {
        if (at[i] < least || at[i] >= extent) fail_out_of_range(at[i], axes[k], table);
        shift[i * runs[0].stride] += (at[i] < 0 ? at[i] + extent : at[i]) * table.strides[axes[k]];
      }
    });
  }
  return with_shape(shifts, positions[0].shape);
}

// Where in `table` the node's map leads, for positions in a shape that is not empty.
Addressing address(const Node& node, const Bindings& sizes, const Extents& shape,
                   const Array& table, std::span<const Array> positions) {
  Addressing addressing(shape);
  if (!positions.empty()) addressing.shifts = shifts_of(node, table, positions);
  for (int axis = 0; axis < table.rank(); ++axis) {
    const Sum sum = bind_symbols(node.map[axis], sizes, shape);
    Addressing alone(shape);
    alone.add(sum, 1);
    const Range range = alone.irregular.empty() ? reach(alone.base, alone.strides, shape) : Range{};
    if (range.min < 0) fail_out_of_range(range.min, axis, table);
    if (range.max >= table.shape[axis]) fail_out_of_range(range.max, axis, table);
    addressing.add(sum, table.strides[axis]);
  }
  addressing.allowed = reach(0, table.strides, table.shape);
  return addressing;
}

// Shrinks the shape to 1 along the axes that the offset does not depend on.
void keep_distinct(Addressing& addressing) {
  for (int axis = 0; axis < addressing.shape.size(); ++axis) {
    if (addressing.strides[axis] != 0 || addressing.shifts.varies_along(axis)) continue;
    if (!uses_axis(addressing.irregular, axis)) addressing.shape[axis] = 1;
  }
}

// The sum at each position in `shape`, computed only along the axes that it uses.
Array tabulate(const Sum& sum, const Extents& shape) {
  Extents distinct = shape;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (!uses_axis(sum, axis)) distinct[axis] = 1;
  }
  const Array table = new_array(DType::i64, distinct);
  auto* next = reinterpret_cast<int64_t*>(table.storage.get());
  Extents position(shape.size(), 0);
  do {
    *next++ = value_at(sum, position);
  } while (advance(position, distinct, static_cast<int>(shape.size())));
  return with_shape(table, shape);
}

// The positions from row-major number `first` on lead to `offset`, `offset + stride`, and so on.
struct Stretch {
  int64_t first;
  int64_t count;
  int64_t offset;
  int64_t stride;
};

void for_each_stretch(const Addressing& to, const std::function<void(const Stretch&)>& visit) {
  const auto* shifts = reinterpret_cast<const int64_t*>(to.shifts.storage.get());
  const auto checked_visit = [&](const Stretch& stretch) {
    const int64_t end = stretch.offset + stretch.stride * (stretch.count - 1);
    if (std::min(stretch.offset, end) < to.allowed.min ||
        std::max(stretch.offset, end) > to.allowed.max) {
      fail("the index map leaves its tensor at element {}", stretch.first);
    }
    visit(stretch);
  };
  const int last = static_cast<int>(to.shape.size()) - 1;
  Extents position(to.shape.size(), 0);
  const auto regular_offset = [&] {
    return to.base + offset_at(position, to.strides) +
           shifts[offset_at(position, to.shifts.strides)];
  };

  if (last >= 0 && !uses_axis(to.irregular, last) && !to.shifts.varies_along(last)) {
    const Array table = tabulate(to.irregular, to.shape);
    const auto* irregular = reinterpret_cast<const int64_t*>(table.storage.get());
    Stretch row{0, to.shape[last], 0, to.strides[last]};
    do {
      row.offset = regular_offset() + irregular[offset_at(position, table.strides)];
      checked_visit(row);
      row.first += row.count;
    } while (advance(position, to.shape, last));
    return;
  }
  const auto offset = [&] { return regular_offset() + value_at(to.irregular, position); };
  Stretch stretch{0, 1, offset(), 0};
  while (advance(position, to.shape, last + 1)) {
    const int64_t next = offset();
    if (stretch.count == 1) stretch.stride = next - stretch.offset;
    if (next == stretch.offset + stretch.count * stretch.stride) {
      ++stretch.count;
    } else {
      checked_visit(stretch);
      stretch = {stretch.first + stretch.count, 1, next, 0};
    }
  }
  checked_visit(stretch);
}

// Whether the map provably keeps the row-major order of a dense table.
bool only_reshapes(const Node& node, const Bindings& sizes, const Extents& shape,
                   const Array& table) {
  if (node.op != Op::view || !is_dense(table)) return false;
  const Shape bound(shape.begin(), shape.end());
  const Index at = identity_index(bound);
  const Index read = substitute(apply_map(node.map, at), Substitution(sizes.begin(), sizes.end()));
  return flatten(read, {table.shape.begin(), table.shape.end()}) == flatten(at, bound) &&
         element_count(bound) == to_tensor(table).count();
}

// Joins the updates to a dense table in double or int64, and rounds once.
template <class T>
void combine_into(const Array& table, const Addressing& to, const Array& updates,
                  T (*join)(T, T, T)) {
  const auto widened = [](const Array& dense) {
    std::vector<T> values(to_tensor(dense).count());
    load(dense.run(0, 1), std::ssize(values), values.data());
    return values;
  };
  std::vector<T> totals = widened(table);
  const std::vector<T> terms = widened(array_of(to_tensor(updates)));
  for_each_stretch(to, [&](const Stretch& stretch) {
    for (int64_t i = 0; i < stretch.count; ++i) {
      T& total = totals[stretch.offset + i * stretch.stride];
      total = join(total, terms[stretch.first + i], 0);
    }
  });
  store(table.run(0, 1), std::ssize(totals), totals.data());
}

}  // namespace

Array index(const Node& node, const Bindings& sizes) {
  const Extents shape = evaluate(node.shape(), sizes);
  Addressing numbers(shape);
  numbers.add(bind_symbols(node.map[0], sizes, shape), 1);
  keep_distinct(numbers);
  const Tensor values = Tensor::zeros(DType::i64, numbers.shape);
  for_each_stretch(numbers, [&](const Stretch& stretch) {
    for (int64_t i = 0; i < stretch.count; ++i) {
      values.as<int64_t>()[stretch.first + i] = stretch.offset + i * stretch.stride;
    }
  });
  return with_shape(cast(array_of(values), node.type.dtype), shape);
}

Array gather(const Node& node, const Bindings& sizes, const Array& table,
             std::span<const Array> positions) {
  const Extents shape = evaluate(node.shape(), sizes);
  Addressing from = address(node, sizes, shape, table, positions);
  const bool one_shift = distinct_shape({&from.shifts, 1}) == Extents(shape.size(), 1);
  if (from.irregular.empty() && one_shift) {
    const int64_t shift = *reinterpret_cast<const int64_t*>(from.shifts.storage.get());
    return {table.dtype, shape, from.strides, table.storage, table.offset + from.base + shift};
  }
  if (only_reshapes(node, sizes, shape, table)) {
    return array_of({table.dtype, shape, to_tensor(table).data});
  }
  keep_distinct(from);
  const Array result = new_array(table.dtype, from.shape);
  for_each_stretch(from, [&](const Stretch& stretch) {
    copy(result.run(stretch.first, 1), table.run(stretch.offset, stretch.stride), stretch.count);
  });
  return with_shape(result, shape);
}

void cache_write(const Node& node, const Bindings& sizes, const Array& state, const Array& values,
                 std::span<const Array> positions) {
  if (values.empty()) return;
  const Array dense = array_of(to_tensor(values));
  for_each_stretch(address(node, sizes, values.shape, state, positions), [&](const Stretch& to) {
    copy(state.run(to.offset, to.stride), dense.run(to.first, 1), to.count);
  });
}

Array scatter(const Node& node, const Bindings& sizes, const Array& table, const Array& updates,
              std::span<const Array> positions) {
  Array result = dense_copy(table, table.dtype);
  if (!node.combines || updates.empty()) {
    cache_write(node, sizes, result, updates, positions);
    return result;
  }
  const Addressing to = address(node, sizes, updates.shape, result, positions);
  const PointwiseInfo& join =
      info_of(node.reduction == Reduction::sum ? Pointwise::add : Pointwise::max);
  if (is_float(table.dtype)) {
    combine_into(result, to, updates, join.on_floats);
  } else {
    combine_into(result, to, updates, join.on_integers);
  }
  return result;
}

}  // namespace tinyfuse::cpu
