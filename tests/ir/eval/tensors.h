// Short ways to write tensors and read them back.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "ir/eval/compare.h"
#include "ir/tensor.h"
#include "tests/testing.h"

namespace tinyfuse::testing {

using Values = std::vector<double>;
inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline Tensor tensor(DType dtype, const std::vector<int64_t>& shape, const Values& values) {
  Tensor result = Tensor::zeros(dtype, shape);
  REQUIRE(result.count() == values.size());
  for (size_t i = 0; i < values.size(); ++i) result.set(static_cast<int64_t>(i), values[i]);
  return result;
}

// 0, 1, 2, ... in row-major order.
inline Tensor counting(DType dtype, const std::vector<int64_t>& shape) {
  Tensor result = Tensor::zeros(dtype, shape);
  for (int64_t i = 0; i < result.count(); ++i) result.set(i, i);
  return result;
}

inline void check_values(const Tensor& actual, const Values& expected, double tolerance = 0) {
  const Difference difference = compare(actual, tensor(actual.dtype, actual.shape, expected));
  CHECK_MESSAGE(difference.error <= tolerance, difference.description);
}

}  // namespace tinyfuse::testing
