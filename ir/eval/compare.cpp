// Computes the relative L2 error between two tensors, and finds the element that adds most to it.
#include "ir/eval/compare.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <type_traits>

#include "ir/array.h"
#include "support/format.h"

namespace tinyfuse {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Totals {
  double squared_gaps = 0;
  double squared_values = 0;
  double worst_gap = 0;
  int64_t worst = 0;  // its row-major offset
};

template <class T>
Totals add_up(const Tensor& actual, const Tensor& expected) {
  Totals totals;
  std::array<T, cpu::kLongestRun> got;
  std::array<T, cpu::kLongestRun> wanted;
  for (int64_t done = 0; done < expected.count(); done += cpu::kLongestRun) {
    const int64_t count = std::min(cpu::kLongestRun, expected.count() - done);
    cpu::load(cpu::Run{actual.dtype, actual.data.get(), 1}.from(done), count, got.data());
    cpu::load(cpu::Run{expected.dtype, expected.data.get(), 1}.from(done), count, wanted.data());
    for (int64_t i = 0; i < count; ++i) {
      const bool agree = got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]));
      double gap = agree ? 0 : kInfinity;
      if constexpr (std::is_floating_point_v<T>) {
        if (std::isfinite(got[i]) && std::isfinite(wanted[i])) {
          gap = std::abs(got[i] - wanted[i]);
          totals.squared_values += wanted[i] * wanted[i];
        }
      }
      totals.squared_gaps += gap * gap;
      if (gap > totals.worst_gap) {
        totals.worst_gap = gap;
        totals.worst = done + i;
      }
    }
  }
  return totals;
}

}  // namespace

Difference compare(const Tensor& actual, const Tensor& expected) {
  const bool floats = is_float(actual.dtype) && is_float(expected.dtype);
  if (actual.shape != expected.shape || (!floats && actual.dtype != expected.dtype)) {
    return {kInfinity, fmt::format("it is {} and should be {}", to_string(actual.type()),
                                   to_string(expected.type()))};
  }
  const Totals totals =
      floats ? add_up<double>(actual, expected) : add_up<int64_t>(actual, expected);
  if (totals.worst_gap == 0) return {0, "every element is equal"};

  const Index position = unflatten(totals.worst, expected.type().shape);
  return {std::sqrt(totals.squared_gaps / (totals.squared_values > 0 ? totals.squared_values : 1)),
          fmt::format("element {} is {} and should be {}", to_string(position),
                      to_string(actual.get(totals.worst)), to_string(expected.get(totals.worst)))};
}

}  // namespace tinyfuse
