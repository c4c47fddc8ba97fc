// Lists the pointwise ops. To add an op, add its name to the enum and its row here.
#include "ir/pointwise.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ir/size/size_atoms.h"

namespace tinyfuse {
namespace {

// Integer arithmetic wraps, so it is done unsigned.
int64_t wrap_add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + b);
}
int64_t wrap_sub(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) - b);
}
int64_t wrap_mul(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * b);
}
int64_t wrap_div(int64_t a, int64_t b) { return b == -1 ? wrap_sub(0, a) : floor_divide(a, b); }
int64_t wrap_mod(int64_t a, int64_t b) {
  return b == 0 ? 0 : wrap_sub(a, wrap_mul(wrap_div(a, b), b));
}

// A negative exponent gives the true power, truncated.
int64_t wrap_pow(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  int64_t power = 1;
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits /= 2) {
    if (bits % 2 != 0) power = wrap_mul(power, base);
    base = wrap_mul(base, base);
  }
  return power;
}

// The remainder has the divisor's sign.
double real_mod(double a, double b) {
  const double rest = std::fmod(a, b);
  if (rest == 0) return std::copysign(0.0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

double binade_of(double x) {
  if (!std::isfinite(x)) return INFINITY;
  return std::ldexp(1.0, std::ilogb(std::max(std::abs(x), 0x1p-126)));
}

#define MEANS(Type, expression) \
  [](Type a, [[maybe_unused]] Type b, [[maybe_unused]] Type c) -> Type { return expression; }
#define REAL(expression) MEANS(double, expression)
#define WHOLE(expression) MEANS(int64_t, expression)
#define BOTH(expression) REAL(expression), WHOLE(expression)

using enum Accepts;
using P = Pointwise;

// clang-format off
const auto kTable = std::to_array<PointwiseInfo>({
  {P::neg, "neg", 1, numbers, false, 1, "-{0}", "wrap_neg({0})", REAL(-a), WHOLE(wrap_sub(0, a))},
  {P::abs, "abs", 1, numbers, false, 1, "fabsf({0})", "wrap_abs({0})", REAL(std::fabs(a)), WHOLE(a < 0 ? wrap_sub(0, a) : a)},
  {P::exp, "exp", 1, floats, false, 8, "expf({0})", "", REAL(std::exp(a)), nullptr},
  {P::log, "log", 1, floats, false, 20, "logf({0})", "", REAL(std::log(a)), nullptr},
  {P::sqrt, "sqrt", 1, floats, false, 8, "sqrtf({0})", "", REAL(std::sqrt(a)), nullptr},
  {P::rsqrt, "rsqrt", 1, floats, false, 4, "rsqrtf({0})", "", REAL(1 / std::sqrt(a)), nullptr},
  {P::sin, "sin", 1, floats, false, 25, "sinf({0})", "", REAL(std::sin(a)), nullptr},
  {P::cos, "cos", 1, floats, false, 25, "cosf({0})", "", REAL(std::cos(a)), nullptr},
  {P::tanh, "tanh", 1, floats, false, 16, "tanhf({0})", "", REAL(std::tanh(a)), nullptr},
  {P::erf, "erf", 1, floats, false, 20, "erff({0})", "", REAL(std::erf(a)), nullptr},
  {P::floor, "floor", 1, numbers, false, 1, "floorf({0})", "{0}", REAL(std::floor(a)), WHOLE(a)},
  {P::logical_not, "not", 1, bools, true, 1, "", "!{0}", nullptr, WHOLE(a == 0)},
  {P::relu, "relu", 1, numbers, false, 1, "relu({0})", "relu({0})", BOTH(a < 0 ? 0 : a)},
  {P::sigmoid, "sigmoid", 1, floats, false, 16, "sigmoid({0})", "", REAL(1 / (1 + std::exp(-a))), nullptr},
  {P::silu, "silu", 1, floats, false, 16, "silu({0})", "", REAL(a / (1 + std::exp(-a))), nullptr},
  {P::add, "add", 2, numbers, false, 1, "{0} + {1}", "wrap_add({0}, {1})", REAL(a + b), WHOLE(wrap_add(a, b))},
  {P::sub, "sub", 2, numbers, false, 1, "{0} - {1}", "wrap_sub({0}, {1})", REAL(a - b), WHOLE(wrap_sub(a, b))},
  {P::mul, "mul", 2, numbers, false, 1, "{0} * {1}", "wrap_mul({0}, {1})", REAL(a * b), WHOLE(wrap_mul(a, b))},
  {P::div, "div", 2, numbers, false, 8, "{0} / {1}", "floor_div({0}, {1})", REAL(a / b), WHOLE(wrap_div(a, b))},
  {P::pow, "pow", 2, numbers, false, 60, "powf({0}, {1})", "wrap_pow({0}, {1})", REAL(std::pow(a, b)), WHOLE(wrap_pow(a, b))},
  {P::mod, "mod", 2, numbers, false, 20, "floor_mod({0}, {1})", "floor_mod({0}, {1})", REAL(real_mod(a, b)), WHOLE(wrap_mod(a, b))},
  {P::min, "min", 2, anything, false, 2, "minimum({0}, {1})", "minimum({0}, {1})", REAL(a < b || std::isnan(a) ? a : b), WHOLE(std::min(a, b))},
  {P::max, "max", 2, anything, false, 2, "maximum({0}, {1})", "maximum({0}, {1})", REAL(a > b || std::isnan(a) ? a : b), WHOLE(std::max(a, b))},
  {P::eq, "eq", 2, anything, true, 1, "{0} == {1}", "{0} == {1}", BOTH(a == b)},
  {P::ne, "ne", 2, anything, true, 1, "{0} != {1}", "{0} != {1}", BOTH(a != b)},
  {P::lt, "lt", 2, anything, true, 1, "{0} < {1}", "{0} < {1}", BOTH(a < b)},
  {P::le, "le", 2, anything, true, 1, "{0} <= {1}", "{0} <= {1}", BOTH(a <= b)},
  {P::gt, "gt", 2, anything, true, 1, "{0} > {1}", "{0} > {1}", BOTH(a > b)},
  {P::ge, "ge", 2, anything, true, 1, "{0} >= {1}", "{0} >= {1}", BOTH(a >= b)},
  {P::logical_and, "and", 2, bools, true, 1, "", "{0} && {1}", nullptr, WHOLE(a != 0 && b != 0)},
  {P::logical_or, "or", 2, bools, true, 1, "", "{0} || {1}", nullptr, WHOLE(a != 0 || b != 0)},
  {P::where, "where", 3, anything, false, 1, "{0} ? {1} : {2}", "choose({0}, {1}, {2})", BOTH(a != 0 ? b : c)},
  {P::binade, "binade", 1, floats, false, 2, "binade({0})", "", REAL(binade_of(a)), nullptr},
});
// clang-format on

}  // namespace

std::span<const PointwiseInfo> pointwise_table() {
  return std::span(kTable).first(static_cast<int>(Pointwise::binade));
}

const PointwiseInfo& info_of(Pointwise op) { return kTable[static_cast<int>(op)]; }

bool accepts(Pointwise op, DType dtype) {
  const Accepts accepted = info_of(op).accepts;
  if (dtype == DType::boolean) return accepted == bools || accepted == anything;
  return accepted != bools && (is_float(dtype) || accepted != floats);
}

Scalar fold(Pointwise op, std::span<const Scalar> operands, DType result) {
  if (std::holds_alternative<double>(operands.back())) {
    std::array<double, 3> x{};
    std::transform(operands.begin(), operands.end(), x.begin(), as_double);
    return convert(info_of(op).on_floats(x[0], x[1], x[2]), result);
  }
  std::array<int64_t, 3> x{};
  for (size_t i = 0; i < operands.size(); ++i) x[i] = std::get<int64_t>(operands[i]);
  return convert(info_of(op).on_integers(x[0], x[1], x[2]), result);
}

}  // namespace tinyfuse
