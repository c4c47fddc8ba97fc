// Random uses of each core op. A step that does not suit its operand gives up as Unsafe.
#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "ir/pointwise.h"
#include "tests/fuzz/draft.h"

namespace tinyfuse::fuzz {
namespace {

using enum DType;

DType random_dtype(Random& random) {
  return random.choose({f32, f32, f32, f32, f16, f16, bf16, bf16, i32, i32, i64, boolean});
}

Contents random_contents(Random& random) {
  using enum Contents;
  return random.choose({normal, normal, normal, normal, positive, positive, whole, wild});
}

int64_t small_size(Random& random) {
  return random.chance(0.015) ? 0 : random.choose({1, 2, 2, 3, 3, 4, 5, 7, 8});
}

int random_axis(Draft& draft, const Value& x) {
  if (x.rank() == 0) throw Unsafe();
  return draft.random.between(0, x.rank() - 1);
}

// One of the values so far that `suits`, most of the time.
std::optional<Value> find_value(Draft& draft, const std::function<bool(const Value&)>& suits) {
  std::vector<const Value*> found;
  for (const Value& value : draft.state.offered) {
    if (suits(value)) found.push_back(&value);
  }
  if (found.empty() || draft.random.chance(0.25)) return std::nullopt;
  return *found[draft.random.next() % found.size()];
}

// A tensor that broadcasts with `x`.
Value partner(Draft& draft, const Value& x, DType dtype) {
  Random& random = draft.random;
  const std::optional<Value> shared = find_value(draft, [&](const Value& value) {
    return value.dtype() == dtype && value.json != x.json &&
           broadcast_together(x.shape, value.shape);
  });
  if (shared) return *shared;
  Shape shape(x.shape.begin() + (random.chance(0.5) ? 0 : random.between(0, x.rank())),
              x.shape.end());
  for (Size& size : shape) {
    if (!is_written(size) || random.chance(0.2)) {
      size = 1;
    } else if (size == 1 && random.chance(0.3)) {
      size = small_size(random);
    }
  }
  return draft.parameter(0.15, dtype, shape, random_contents(random));
}

Value second_operand(Draft& draft, const Value& x, Pointwise op) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Random& random = draft.random;
  if (random.chance(0.07)) return x;
  if (x.dtype() == boolean || random.chance(op == Pointwise::pow ? 0.25 : 0.65)) {
    return partner(draft, x, x.dtype());
  }
  if (is_integer(x.dtype())) return number(random.choose({-3, -1, 0, 1, 2, 2, 3, 4, 7}), x.dtype());
  if (random.chance(0.05)) return number(random.choose({kInfinity, -kInfinity}), x.dtype());
  return number(random.choose({-2.0, -1.0, -0.5, 0.0, 0.3, 0.5, 1.0, 1.5, 2.0, 2.0, 3.0}),
                x.dtype());
}

Value add_cast(Draft& draft, const Value& x) { return draft.cast(x, random_dtype(draft.random)); }

Value add_iota(Draft& draft, const Value& x) {
  const int axis = random_axis(draft, x);
  Value positions = draft.iota(x.shape[axis]);
  Shape column(x.rank() - axis, 1);
  column[0] = x.shape[axis];
  if (column.size() > 1) positions = draft.reshape(positions, column);
  if (draft.random.chance(0.5)) {
    const Value early = draft.apply("lt", positions, draft.random.between(0, 5));
    return draft.apply("where", {early, x, partner(draft, x, x.dtype())});
  }
  return draft.apply(x.dtype() == boolean ? "ne" : "add", {x, draft.cast(positions, x.dtype())});
}

Value add_reshape(Draft& draft, const Value& x) {
  Random& random = draft.random;
  Shape shape = x.shape;
  const int axis = shape.empty() ? 0 : random_axis(draft, x);
  const int kind = shape.empty() ? 0 : random.between(0, 5);
  if (kind == 0) {
    shape.insert(shape.begin() + random.between(0, x.rank()), 1);
  } else if (kind == 1) {
    shape = {element_count(shape)};
  } else if (kind == 2) {
    std::reverse(shape.begin(), shape.end());
  } else if (kind == 3 && axis > 0) {
    shape[axis - 1] = shape[axis - 1] * shape[axis];
    shape.erase(shape.begin() + axis);
  } else {
    const int64_t whole = shape[axis].constant().value_or(1);
    int64_t factor = random.choose({2, 3, 4, 8});
    while (whole % factor != 0) --factor;
    shape[axis] = floor_div(shape[axis], factor);
    shape.insert(shape.begin() + axis + random.between(0, 1), factor);
  }
  return draft.reshape(x, shape);
}

Value add_broadcast(Draft& draft, const Value& x) {
  Shape shape = x.shape;
  if (draft.random.chance(0.7)) shape.insert(shape.begin(), 1);
  for (Size& size : shape) {
    if (size == 1) size = small_size(draft.random);
  }
  return draft.broadcast(x, shape);
}

Value add_transpose(Draft& draft, const Value& x) {
  if (x.rank() < 2) throw Unsafe();
  if (draft.random.chance(0.2)) {
    return draft.add({"transpose", {x}}, {x.shape.rbegin(), x.shape.rend()});
  }
  std::vector<int> permutation(x.rank());
  std::iota(permutation.begin(), permutation.end(), 0);
  for (int i = 1; i < x.rank(); ++i)
    std::swap(permutation[i], permutation[draft.random.between(0, i)]);
  return draft.transpose(x, permutation);
}

Value add_slice(Draft& draft, const Value& x) {
  Random& random = draft.random;
  const int axis = random_axis(draft, x);
  const Size& size = x.shape[axis];
  std::string attributes =
      fmt::format(R"("axis": {})", random.chance(0.7) ? axis : axis - x.rank());
  for (const char* end : {"start", "stop"}) {
    if (random.chance(0.4)) continue;
    const int reach = static_cast<int>(x.data.shape[axis]) + 1;
    Size position = random.between(-reach, reach);
    if (is_written(size) && random.chance(0.3))
      position = random.choose({size - 1, floor_div(size, 2)});
    attributes += fmt::format(R"(, "{}": {})", end, json_of(position));
  }
  if (random.chance(0.45)) {
    const int step = random.choose({1, 2, 2, 3, -1, -1, -2});
    attributes += fmt::format(R"(, "step": {})", step);
    if (step < 0) draft.cover("slice: backwards");
  }
  const Operation slice{"slice", {x}, attributes};
  const int64_t length = evaluate_only(slice, draft.state.sizes).data.shape[axis];
  if (length == 0 && random.chance(0.9)) throw Unsafe();
  Shape shape = x.shape;
  shape[axis] = size.constant() ? length : Draft::kUnwritten;
  return draft.add(slice, shape);
}

Value add_concat(Draft& draft, const Value& x) {
  Random& random = draft.random;
  const int axis = random_axis(draft, x);
  std::vector<Value> parts{x};
  for (int more = random.choose({0, 1, 1, 1, 1, 2, 3}); more > 0; --more) {
    std::optional<Value> part = find_value(draft, [&](const Value& value) {
      if (value.dtype() != x.dtype() || value.rank() != x.rank()) return false;
      Shape others = value.shape;
      others[axis] = x.shape[axis];
      return others == x.shape;
    });
    if (!part || random.chance(0.4)) {
      Shape fresh = x.shape;
      fresh[axis] = random.chance(0.1) ? 0 : small_size(random);
      if (random.chance(0.15)) fresh[axis] = draft.symbol(draft.extent(fresh[axis]));
      part = draft.input(x.dtype(), fresh, random_contents(random));
    }
    parts.insert(parts.begin() + random.between(0, static_cast<int>(parts.size())), *part);
  }
  return draft.concat(parts, axis);
}

// Positions along an axis of the table, some of them negative.
Value random_indices(Draft& draft, const Value& table, int axis) {
  Random& random = draft.random;
  const int rows = static_cast<int>(table.data.shape[axis]);
  if (rows == 0) throw Unsafe();
  std::optional<Value> indices = find_value(draft, [](const Value& value) {
    return is_integer(value.dtype()) && value.data.count() <= 64;
  });
  if (indices) {
    indices = draft.apply("mod", *indices, random.chance(0.7) ? rows : -rows);
  } else if (random.chance(0.15)) {
    indices = number(random.between(-rows, rows - 1), i64);
  } else {
    Shape shape(random.between(0, 2));
    for (Size& size : shape) size = small_size(random);
    const Tensor data = Tensor::zeros(random.choose({i32, i64}), evaluate(shape, {}));
    for (int64_t i = 0; i < data.count(); ++i)
      data.set(i, int64_t{random.between(-rows, rows - 1)});
    indices = draft.input(shape, data);
  }
  return *indices;
}

Shape picked_by(const Value& indices, Shape table, int axis) {
  table.insert(table.erase(table.begin() + axis), indices.shape.begin(), indices.shape.end());
  return table;
}

Value add_gather(Draft& draft, const Value& table) {
  const int axis = random_axis(draft, table);
  const Value indices = random_indices(draft, table, axis);
  std::string attributes = R"("from_end": true)";
  if (axis != 0) attributes += fmt::format(R"(, "axis": {})", axis - table.rank());
  return draft.add({"gather", {table, indices}, attributes}, picked_by(indices, table.shape, axis));
}

Value add_scatter(Draft& draft, const Value& table) {
  const int axis = random_axis(draft, table);
  const Value indices = random_indices(draft, table, axis);
  const Shape picked = picked_by(indices, table.shape, axis);
  const Value updates = partner(draft, {.shape = picked}, table.dtype());
  if (broadcast_together(picked, updates.shape) != picked) throw Unsafe();
  const bool accumulates = table.dtype() != boolean && draft.random.chance(0.5);
  if (accumulates) draft.cover("scatter: accumulate");
  const std::string attributes = fmt::format(R"("axis": {}, "accumulate": {})", axis, accumulates);
  return draft.add({"scatter", {table, indices, updates}, attributes}, table.shape);
}

Value add_cumsum(Draft& draft, const Value& x) {
  if (x.dtype() == boolean) throw Unsafe();
  return draft.add({"cumsum", {x}, fmt::format(R"("axis": {})", random_axis(draft, x))}, x.shape);
}

Value add_matmul(Draft& draft, const Value& x) {
  Random& random = draft.random;
  if (x.rank() == 0 || x.dtype() == boolean) throw Unsafe();
  if (x.rank() > 1 && random.chance(0.15)) return draft.matmul(x, draft.swap_last_axes(x));
  const bool on_left = random.chance(0.7);
  Shape shape{on_left || x.rank() == 1 ? x.shape.back() : x.shape[x.rank() - 2]};
  if (random.chance(0.85)) {
    shape.insert(on_left ? shape.end() : shape.begin(), small_size(random));
    if (random.chance(0.4)) {
      shape.insert(shape.begin(), x.rank() > 2 ? x.shape[x.rank() - 3] : small_size(random));
    }
  }
  const Value other = draft.parameter(0.3, x.dtype(), shape, random_contents(random), 0.5);
  return on_left ? draft.matmul(x, other) : draft.matmul(other, x);
}

}  // namespace

Value random_input(Draft& draft) {
  Random& random = draft.random;
  Shape shape(random.choose({0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4}));
  int64_t count = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    int64_t size = small_size(random);
    if (random.chance(0.4)) size = random.choose({12, 13, 16, 31, 32, 33, 64, 67, 128, 257, 1031});
    if (count * size > 4200) size = 2;
    count *= std::max<int64_t>(size, 1);
    shape[axis] = random.chance(0.2) ? draft.symbol(size) : size;
  }
  const DType dtype = random_dtype(random);
  return draft.input(dtype, shape, random_contents(random));
}

Value add_pointwise(Draft& draft, const Value& x) {
  using enum Pointwise;
  Random& random = draft.random;
  const PointwiseInfo* info = nullptr;
  do {
    info = &pointwise_table()[random.next() % pointwise_table().size()];
    if (random.chance(0.2)) info = &info_of(random.choose({add, sub, mul, where}));
  } while (!accepts(info->op, x.dtype()) ||
           (info->gives_bool && x.dtype() != boolean && random.chance(0.5)));
  const std::string op(info->name);
  std::vector<Value> operands{x};
  const bool wants_positive = std::set{log, sqrt, rsqrt, pow, div}.contains(info->op);
  if (wants_positive && is_float(x.dtype()) && random.chance(0.6)) {
    operands[0] = draft.apply("add", draft.apply("abs", {x}), 0.5);
  }
  if (info->arity > 1) {
    operands.push_back(second_operand(draft, x, info->op));
    if (random.chance(0.35)) std::swap(operands[0], operands[1]);
  }
  if (info->op == where) {
    operands.insert(operands.begin(), partner(draft, x, boolean));
    if (x.dtype() == boolean && random.chance(0.7))
      operands = {x, number(1.5, f32), number(-2, f32)};
  }
  return draft.apply(op, operands);
}

Value add_reduction(Draft& draft, const Value& x) {
  const std::string op = draft.random.choose(
      {"reduce_sum", "reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "argmax"});
  if (op == "reduce_mean" && !is_float(x.dtype())) throw Unsafe();
  if (op == "reduce_sum" && x.dtype() == boolean) throw Unsafe();
  const int axis = random_axis(draft, x);
  return draft.reduce(op, x, axis, draft.random.chance(0.6));
}

Value add_row_function(Draft& draft, const Value& x) {
  Random& random = draft.random;
  const int axis = random_axis(draft, x);
  if (!is_float(x.dtype())) throw Unsafe();
  const std::string op = random.choose({"softmax", "log_softmax", "layer_norm", "rms_norm"});
  if (op.ends_with("softmax")) return draft.softmax(op, x, axis);
  const Shape row{x.shape.back()};
  std::vector<Value> operands{x, draft.parameter(0.7, x.dtype(), row, Contents::positive, 0.7)};
  if (op == "layer_norm") operands.push_back(draft.parameter(0.7, x.dtype(), row));
  return draft.add({op, operands, fmt::format(R"("eps": {})", random.choose({1e-5, 1e-6, 0.1}))},
                   x.shape);
}

Value add_gelu(Draft& draft, const Value& x) {
  if (!is_float(x.dtype())) throw Unsafe();
  const char* form = draft.random.choose({"", R"("approximate": false)", R"("approximate": true)"});
  return draft.add({"gelu", {x}, form}, x.shape);
}

Value add_any(Draft& draft, const Value& x) {
  if (draft.random.chance(0.38)) return add_pointwise(draft, x);
  return draft.random.choose({add_cast, add_cast, add_iota, add_reshape, add_reshape, add_broadcast,
                              add_transpose, add_transpose, add_slice, add_slice, add_concat,
                              add_gather, add_reduction, add_reduction, add_row_function, add_gelu,
                              add_matmul, add_scatter, add_cumsum})(draft, x);
}

}  // namespace tinyfuse::fuzz
