// Describes each pointwise op in one table: its types, its meaning, its cost and its CUDA.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "ir/dtype.h"

namespace tinyfuse {

// clang-format off
enum class Pointwise {
  neg, abs, exp, log, sqrt, rsqrt, sin, cos, tanh, erf, floor, logical_not, relu, sigmoid, silu,
  add, sub, mul, div, pow, mod, min, max, eq, ne, lt, le, gt, ge, logical_and, logical_or, where,
  // Only passes use this. It is the largest power of two up to |x|, and at least f32's smallest
  // normal number. For what is not finite it is infinity.
  binade,
};
// clang-format on

// The types that an op's operands may have. All share one, but for the condition of `where`.
enum class Accepts { floats, numbers, bools, anything };

struct PointwiseInfo {
  Pointwise op;
  std::string_view name;
  int arity;
  Accepts accepts;
  bool gives_bool;
  int cost;  // roughly, GPU instructions
  // CUDA, with {0}, {1} and {2} for operands. Functions are from codegen/kernels/base/scalar.cuh.
  std::string_view float_cuda;
  std::string_view integer_cuda;
  // The meaning, before the result is converted to its type. Null for types that are not accepted.
  double (*on_floats)(double, double, double);
  int64_t (*on_integers)(int64_t, int64_t, int64_t);  // bools too
};

std::span<const PointwiseInfo> pointwise_table();  // those that a graph may use
const PointwiseInfo& info_of(Pointwise op);
bool accepts(Pointwise op, DType dtype);

// Applies an op to values whose types it accepts, and converts the result to `result`.
Scalar fold(Pointwise op, std::span<const Scalar> operands, DType result);

}  // namespace tinyfuse
