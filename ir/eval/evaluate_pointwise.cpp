// Evaluates pointwise ops, casts, reductions and scans.
// They work in double or int64, and round once.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <type_traits>

#include "ir/eval/evaluate_ops.h"

namespace tinyfuse::cpu {
namespace {

// In each of these, arrays[0] is the result and the rest are its operands.
template <class T>
void apply_meaning(std::span<const Array> arrays, T (*meaning)(T, T, T)) {
  std::array<std::array<T, kLongestRun>, 4> values;
  // An operand that the op lacks is a second look at its first.
  const T* a = values[1].data();
  const T* b = arrays.size() > 2 ? values[2].data() : a;
  const T* c = arrays.size() > 3 ? values[3].data() : a;
  for_each_run(arrays, [&](std::span<const Run> runs, int64_t count) {
    for (size_t i = 1; i < runs.size(); ++i) load(runs[i], count, values[i].data());
    for (int64_t i = 0; i < count; ++i) values[0][i] = meaning(a[i], b[i], c[i]);
    store(runs[0], count, values[0].data());
  });
}

template <class Operator>
void apply_operator(std::span<const Array> arrays) {
  for_each_run(arrays, [](std::span<const Run> runs, int64_t count) {
    auto* result = reinterpret_cast<float*>(runs[0].first);
    const auto* a = reinterpret_cast<const float*>(runs[1].first);
    const auto* b = reinterpret_cast<const float*>(runs[2].first);
    for (int64_t i = 0; i < count; ++i) {
      result[i * runs[0].stride] = Operator()(a[i * runs[1].stride], b[i * runs[2].stride]);
    }
  });
}

// For the four arithmetic ops, f32 gives the very bits that rounding the double would.
void apply_on_floats(Pointwise function, std::span<const Array> arrays) {
  if (arrays[0].dtype == DType::f32) {
    if (function == Pointwise::add) return apply_operator<std::plus<float>>(arrays);
    if (function == Pointwise::sub) return apply_operator<std::minus<float>>(arrays);
    if (function == Pointwise::mul) return apply_operator<std::multiplies<float>>(arrays);
    if (function == Pointwise::div) return apply_operator<std::divides<float>>(arrays);
  }
  apply_meaning(arrays, info_of(function).on_floats);
}

template <class T>
T identity_of(Reduction reduction, DType dtype) {
  if (reduction == Reduction::sum) return 0;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (dtype == DType::boolean) return reduction == Reduction::min ? 1 : 0;
  return std::get<T>(convert(reduction == Reduction::min ? kInfinity : -kInfinity, dtype));
}

template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;  // integers wrap

template <class T>
void scan_line(const Run& line, int64_t length, const Run& result) {
  Total<T> total = 0;
  std::array<T, kLongestRun> values;
  for (int64_t done = 0; done < length; done += kLongestRun) {
    const int64_t count = std::min(kLongestRun, length - done);
    load(line.from(done), count, values.data());
    for (int64_t i = 0; i < count; ++i) {
      total += static_cast<Total<T>>(values[i]);
      values[i] = static_cast<T>(total);
    }
    store(result.from(done), count, values.data());
  }
}

template <class T>
void reduce_line(Reduction reduction, const Run& line, int64_t length, const Run& result) {
  Total<T> total = 0;
  T best = identity_of<T>(reduction, line.dtype);
  int64_t best_at = 0;
  std::array<T, kLongestRun> values;
  for (int64_t done = 0; done < length && !std::isnan(best); done += kLongestRun) {
    const int64_t count = std::min(kLongestRun, length - done);
    load(line.from(done), count, values.data());
    if (reduction == Reduction::sum) {
      for (int64_t i = 0; i < count; ++i) total += static_cast<Total<T>>(values[i]);
      continue;
    }
    for (int64_t i = 0; i < count && !std::isnan(best); ++i) {
      if (reduction == Reduction::min ? values[i] >= best : values[i] <= best) continue;
      best = values[i];
      best_at = done + i;
    }
  }
  if (reduction == Reduction::argmax) return store(result, 1, &best_at);
  if (reduction == Reduction::sum) best = static_cast<T>(total);
  store(result, 1, &best);
}

}  // namespace

Array pointwise(Pointwise function, std::span<const Array> operands, DType dtype) {
  std::vector<Array> arrays{new_array(dtype, distinct_shape(operands))};
  for (const Array& operand : operands) arrays.push_back(with_shape(operand, arrays[0].shape));
  if (is_float(operands.back().dtype)) {
    apply_on_floats(function, arrays);
  } else {
    apply_meaning<int64_t>(arrays, info_of(function).on_integers);
  }
  return with_shape(arrays[0], operands[0].shape);
}

Array cast(const Array& x, DType dtype) {
  if (x.dtype == dtype) return x;
  return with_shape(dense_copy(with_shape(x, distinct_shape({&x, 1})), dtype), x.shape);
}

Array reduce(Reduction reduction, const Array& x, int axis, DType dtype) {
  const Array starts = drop_axis(x, axis);
  const Extents shape = distinct_shape({&starts, 1});
  const std::array arrays{new_array(dtype, shape), with_shape(starts, shape)};
  const auto reduce_one = is_float(x.dtype) ? reduce_line<double> : reduce_line<int64_t>;
  for_each_run(arrays, [&](std::span<const Run> runs, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const Run line{x.dtype, runs[1].from(i).first, x.strides[axis]};
      reduce_one(reduction, line, x.shape[axis], runs[0].from(i));
    }
  });
  return with_shape(arrays[0], starts.shape);
}

Array scan(const Array& x, int axis) {
  Array result = new_array(x.dtype, x.shape);
  const std::array starts{drop_axis(result, axis), drop_axis(x, axis)};
  const auto scan_one = is_float(x.dtype) ? scan_line<double> : scan_line<int64_t>;
  for_each_run(starts, [&](std::span<const Run> runs, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      scan_one({x.dtype, runs[1].from(i).first, x.strides[axis]}, x.shape[axis],
               {x.dtype, runs[0].from(i).first, result.strides[axis]});
    }
  });
  return result;
}

}  // namespace tinyfuse::cpu
