// Evaluates one op at a time, and carries error estimates through it.
#include "tests/fuzz/value.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <set>

#include "ir/array.h"
#include "ir/eval/evaluate.h"
#include "ir/read/read_graph.h"
#include "tests/fuzz/random_graph.h"

namespace tinyfuse::fuzz {
namespace {

constexpr double kUlp = 0x1p-23;  // of f32, relative
constexpr double kMargin = 8;     // how many errors a value must lie from a jump or a pole
// Arithmetic stays under this: f16 does not overflow, and no element hides the others' errors.
constexpr double kLargest = 1e4;

double rounding_of(DType dtype) {
  if (dtype == DType::bf16) return 0x1p-8;
  return dtype == DType::f16 ? 0x1p-11 : kUlp;
}

DType coarser(DType a, DType b) { return rounding_of(a) >= rounding_of(b) ? a : b; }

void require(bool safe) {
  if (!safe) throw Unsafe();
}

std::span<float> elements(const Tensor& f32) { return {f32.as<float>(), f32.bytes() / 4}; }

// A new f32 tensor with the elements of `tensor`, broadcast to `shape`.
Tensor spread(const Tensor& tensor, const std::vector<int64_t>& shape) {
  Tensor padded = tensor;
  padded.shape.insert(padded.shape.begin(), shape.size() - tensor.shape.size(), 1);
  return cpu::to_tensor(cpu::dense_copy(cpu::with_shape(cpu::array_of(padded), shape), DType::f32));
}

Tensor mapped(const Tensor& tensor, float (*function)(float)) {
  Tensor result = spread(tensor, tensor.shape);
  for (float& x : elements(result)) x = std::isfinite(x) ? function(x) : 0;
  return result;
}
Tensor magnitudes(const Tensor& tensor) {
  return mapped(tensor, [](float x) { return std::abs(x); });
}
Tensor squares(const Tensor& tensor) {
  return mapped(tensor, [](float x) { return x * x; });
}

bool is_moderate(const Value& value) {
  return std::ranges::all_of(elements(magnitudes(value.data)),
                             [](float x) { return x <= kLargest; });
}
bool is_finite(const Value& value) {
  const Tensor data = convert(value.data, DType::f32);
  return std::ranges::all_of(elements(data), [](float x) { return std::isfinite(x); });
}

// The operation's op and attributes on other tensors, as a graph of one node with no symbols.
Tensor run(const std::string& op, const std::string& attributes, const std::vector<Tensor>& tensors,
           const Bindings& sizes = {}) {
  std::vector<std::string> lets;
  for (const auto& [name, size] : sizes) {
    if (name[0] != '?') lets.push_back(fmt::format(R"("{}": {})", name, size));
  }
  std::vector<std::string> inputs;
  std::vector<std::string> names;
  for (const Tensor& tensor : tensors) {
    names.push_back(fmt::format("\"x{}\"", names.size()));
    inputs.push_back(fmt::format(R"({}: {{"dtype": "{}", "shape": [{}]}})", names.back(),
                                 name_of(tensor.dtype), fmt::join(tensor.shape, ", ")));
  }
  const std::string text = fmt::format(
      R"({{"format": 1, "let": {{{}}}, "inputs": {{{}}}, "outputs": ["y"],
           "nodes": [{{"out": "y", "op": "{}", "in": [{}]{}{}}}]}})",
      fmt::join(lets, ", "), fmt::join(inputs, ", "), op, fmt::join(names, ", "),
      attributes.empty() ? "" : ", ", attributes);
  const auto leaves = [&](const Node& node) { return tensors[std::stoi(node.name.substr(1))]; };
  return evaluate(read_graph({"one node", text}).graph, {}, leaves).at("y");
}

// Adds the result's own rounding, which is independent of the errors that came in.
void add_rounding(Value& y, double ulps) {
  require(is_moderate(y));
  y.coarsest = coarser(y.coarsest, y.dtype());
  const double relative = std::max(rounding_of(y.dtype()), ulps * kUlp);
  const double underflow = y.dtype() == DType::f16 ? 0x1p-24 : 1e-30;
  const Tensor data = convert(y.data, DType::f32);
  for (int64_t i = 0; i < data.count(); ++i) {
    const float x = elements(data)[i];
    float& error = elements(y.error)[i];
    const double own = relative * std::abs(x) + underflow;
    error = std::isfinite(x) ? static_cast<float>(std::hypot(error, own)) : 0;
  }
}

// How far the result moves when each operand in turn strays by its error.
double sensitivity(const PointwiseInfo& info, const std::array<double, 3>& x,
                   const std::array<double, 3>& errors) {
  const double centre = info.on_floats(x[0], x[1], x[2]);
  double total = 0;
  for (int k = 0; k < info.arity; ++k) {
    if (errors[k] == 0 && x[k] != 0) continue;
    double largest = 0;
    for (const double step : {-kMargin * errors[k], kMargin * errors[k]}) {
      std::array<double, 3> moved = x;
      moved[k] = x[k] == 0 ? step : x[k] + step;  // even an exact zero may have either sign
      const double y = info.on_floats(moved[0], moved[1], moved[2]);
      if (y == centre || (std::isnan(y) && std::isnan(centre))) continue;
      require(std::isfinite(y - centre) && info.op != Pointwise::floor);
      largest = std::max(largest, std::abs(y - centre));
    }
    total += largest / kMargin;
  }
  return total;
}

void estimate_pointwise(const PointwiseInfo& info, const std::vector<Value>& operands, Value& y) {
  std::vector<Tensor> data;
  std::vector<Tensor> errors;
  for (const Value& operand : operands) {
    require(info.op != Pointwise::mod || operand.exact());
    data.push_back(spread(operand.data, y.data.shape));
    errors.push_back(spread(operand.error, y.data.shape));
  }
  using enum Pointwise;
  const bool selects = std::set{neg, abs, floor, relu, min, max, where}.contains(info.op);
  for (int64_t i = 0; i < y.error.count(); ++i) {
    std::array<double, 3> x{};
    std::array<double, 3> e{};
    for (int k = 0; k < info.arity; ++k) {
      x[k] = data[k].as<float>()[i];
      e[k] = errors[k].as<float>()[i];
    }
    if (info.gives_bool) {
      require(e[0] + e[1] == 0 || !(std::abs(x[0] - x[1]) <= kMargin * (e[0] + e[1])));
      continue;
    }
    // A negative base has a power only where the exponent is exactly whole.
    require(info.op != pow || e[1] == 0 || !(x[0] < 0));
    const double meaning = info.on_floats(x[0], x[1], x[2]);
    require(selects || !std::isfinite(meaning) || std::abs(meaning) <= kLargest);
    // A whole turn brings a sine back to where it was, which a difference would miss.
    const bool periodic = info.op == sin || info.op == cos;
    y.error.as<float>()[i] = static_cast<float>(periodic ? e[0] : sensitivity(info, x, e));
  }
  if (!selects && !info.gives_bool) add_rounding(y, info.cost == 1 ? 1 : 4);
}

void estimate_cast(const Value& x, Value& y) {
  if (x.exact()) return;
  require(is_moderate(x));
  if (is_float(y.dtype())) {
    y.error = spread(x.error, x.error.shape);
    return add_rounding(y, 0);
  }
  for (int64_t i = 0; i < x.data.count(); ++i) {
    const double centre = as_double(x.data.get(i));
    const double reach = kMargin * x.error.as<float>()[i];
    require(convert(centre - reach, y.dtype()) == convert(centre + reach, y.dtype()));
    require(y.dtype() != DType::boolean || reach == 0 || std::abs(centre) > reach);
  }
}

// Errors are added up in full, since those of a broadcast all point one way. A sum has at most
// `length` terms, from the operands that are floats.
void estimate_sum(const Operation& sum, double length, Value& y) {
  std::vector<Tensor> wide;
  std::vector<Tensor> errors;
  for (const Value& x : sum.operands) {
    const bool is_term = is_float(x.dtype());
    wide.push_back(is_term ? convert(x.data, DType::f32) : x.data);
    errors.push_back(is_term ? magnitudes(x.data) : x.data);
    if (!is_term) continue;
    require(is_moderate(x));
    for (int64_t i = 0; i < x.data.count(); ++i) {
      float& term = errors.back().as<float>()[i];
      term = static_cast<float>(term * kUlp * (1 + std::sqrt(length) / 8)) + x.error.as<float>()[i];
    }
  }
  require(is_moderate(exact_value(run(sum.op, sum.attributes, wide))));
  y.error = run(sum.op, sum.attributes, errors);
  add_rounding(y, 1);
}

// The winner must stay the winner when it falls by its error and the others rise by theirs.
void check_argmax(const Operation& argmax, const Value& y) {
  const Value& x = argmax.operands[0];
  if (x.exact()) return;
  require(is_finite(x));
  const auto moved = [&](double margin) {
    Tensor result = spread(x.data, x.data.shape);
    for (int64_t i = 0; i < result.count(); ++i) {
      result.as<float>()[i] += static_cast<float>(margin * x.error.as<float>()[i]);
    }
    return result;
  };
  std::string along = argmax.attributes;
  if (const size_t at = along.find("false"); at != std::string::npos) along.replace(at, 5, "true");
  if (along.find("keepdims") == std::string::npos) {
    along += along.empty() ? R"("keepdims": true)" : R"(, "keepdims": true)";
  }
  const Tensor floors = spread(run("reduce_max", along, {moved(-kMargin)}), x.data.shape);
  const Tensor ceilings = moved(kMargin);
  int64_t contenders = 0;
  for (int64_t i = 0; i < floors.count(); ++i) {
    contenders += ceilings.as<float>()[i] >= floors.as<float>()[i] ? 1 : 0;
  }
  require(contenders == y.data.count());
}

// An operand's errors add up as if independent, or as if of one sign, whichever is worse.
void estimate_matmul(const Value& a, const Value& b, Value& y) {
  if (a.data.count() == 0 || b.data.count() == 0) return;
  require(is_moderate(a) && is_moderate(b));
  require((a.exact() && b.exact()) || (is_finite(a) && is_finite(b)));
  const auto product = [](const Tensor& left, const Tensor& right) {
    return run("matmul", "", {convert(left, DType::f32), convert(right, DType::f32)});
  };
  require(is_moderate(exact_value(product(a.data, b.data))));  // before f16 makes it infinite
  const auto add_errors = [&](const Tensor& variance, const Tensor& drift) {
    for (int64_t i = 0; i < y.error.count(); ++i) {
      y.error.as<float>()[i] +=
          std::max(std::sqrt(variance.as<float>()[i]), std::abs(drift.as<float>()[i]));
    }
  };
  if (!a.exact()) add_errors(product(squares(a.error), squares(b.data)), product(a.error, b.data));
  if (!b.exact()) add_errors(product(squares(a.data), squares(b.error)), product(a.data, b.error));
  const double steps = std::sqrt(static_cast<double>(a.data.shape.back()));
  const Tensor power = product(squares(a.data), squares(b.data));
  for (int64_t i = 0; i < power.count(); ++i) {
    y.error.as<float>()[i] +=
        static_cast<float>(kUlp * steps / 2) * std::sqrt(power.as<float>()[i]);
  }
  add_rounding(y, steps / 2);
}

// A softmax or a norm has the error of its steps in f32.
void estimate_composite(const Operation& composite, Value& y) {
  const auto step = [](const std::string& op, const std::vector<Value>& operands,
                       const std::string& attributes = "") {
    return evaluate_with_error({op, operands, attributes}, {});
  };
  const auto operand = [&](int k) {
    Value wide = composite.operands[k];
    wide.data = convert(wide.data, DType::f32);
    return wide;
  };
  Value x = operand(0);
  const std::string keep = R"("keepdims": true)";
  if (composite.op.ends_with("softmax")) {
    const std::string along =
        composite.attributes.empty() ? keep : composite.attributes + "," + keep;
    x = step("sub", {x, step("reduce_max", {x}, along)});
    const Value powers = step("exp", {x});
    const Value total = step("reduce_sum", {powers}, along);
    // Not ?:, in which GCC 12 destroys a braced list's values after their scope has ended.
    if (composite.op == "softmax") {
      x = step("div", {powers, total});
    } else {
      x = step("sub", {x, step("log", {total})});
    }
  } else {
    require(is_finite(x));
    const Tensor eps = Tensor::zeros(DType::f32, {});
    eps.set(0, std::stod(composite.attributes.substr(composite.attributes.find(':') + 1)));
    if (composite.op == "layer_norm") x = step("sub", {x, step("reduce_mean", {x}, keep)});
    const Value variance = step("reduce_mean", {step("mul", {x, x})}, keep);
    x = step("mul", {x, step("rsqrt", {step("add", {variance, exact_value(eps)})})});
    x = step("mul", {x, operand(1)});
    if (composite.op == "layer_norm") x = step("add", {x, operand(2)});
  }
  y.error = x.error;
  add_rounding(y, 1);
}

// Its slope is under 1.13, and 1 + erf cancels where x is negative.
void estimate_gelu(const Value& x, Value& y) {
  require(is_moderate(x) && is_finite(x));
  const Tensor sizes = magnitudes(x.data);
  for (int64_t i = 0; i < sizes.count(); ++i) {
    y.error.as<float>()[i] = static_cast<float>(1.13 * x.error.as<float>()[i] +
                                                rounding_of(y.dtype()) * sizes.as<float>()[i]);
  }
  add_rounding(y, 4);
}

double norm_of(const Tensor& tensor) {
  const Tensor terms = magnitudes(tensor);
  double total = 0;
  for (const double term : elements(terms)) total += term * term;
  return std::sqrt(total);
}

}  // namespace

bool Value::exact() const {
  return std::ranges::all_of(elements(error), [](float e) { return e == 0; });
}

Value exact_value(const Tensor& data) {
  return {"", data.type().shape, data, Tensor::zeros(DType::f32, data.shape)};
}

Value evaluate_only(const Operation& operation, const Bindings& sizes) {
  std::vector<Tensor> data;
  data.reserve(operation.operands.size());
  for (const Value& operand : operation.operands) data.push_back(operand.data);
  return exact_value(run(operation.op, operation.attributes, data, sizes));
}

Value evaluate_with_error(const Operation& operation, const Bindings& sizes) {
  Value y = evaluate_only(operation, sizes);
  const std::string& op = operation.op;
  const std::vector<Value>& in = operation.operands;
  const auto has_floats = [](const Value& value) { return is_float(value.dtype()); };
  if (y.data.count() == 0 || std::ranges::none_of(in, has_floats)) return y;
  for (const Value& operand : in) {
    if (!operand.exact()) y.coarsest = coarser(y.coarsest, operand.coarsest);
  }

  const auto pointwise = std::ranges::find(pointwise_table(), op, &PointwiseInfo::name);
  if (pointwise != pointwise_table().end()) {
    estimate_pointwise(*pointwise, in, y);
  } else if (op == "cast") {
    estimate_cast(in[0], y);
  } else if (op == "gelu") {
    estimate_gelu(in[0], y);
  } else if (op == "reduce_sum" || op == "reduce_mean") {
    const auto terms = static_cast<double>(in[0].data.count());
    if (terms > 0) estimate_sum(operation, terms / static_cast<double>(y.data.count()), y);
  } else if (op == "cumsum") {
    estimate_sum(operation, static_cast<double>(std::ranges::max(y.data.shape)), y);
  } else if (op == "scatter" && operation.attributes.ends_with("true")) {  // it accumulates
    estimate_sum(operation, 1, y);
  } else if (op == "argmax") {
    check_argmax(operation, y);
  } else if (op == "matmul") {
    estimate_matmul(in[0], in[1], y);
  } else if (op.ends_with("softmax") || op.ends_with("norm")) {
    estimate_composite(operation, y);
  } else {  // errors move as the elements do, and an extreme has at most the largest
    std::vector<Tensor> errors;
    errors.reserve(in.size());
    for (const Value& x : in) errors.push_back(has_floats(x) ? x.error : x.data);
    y.error = run(op == "reduce_min" ? "reduce_max" : op, operation.attributes, errors, sizes);
  }
  return y;
}

void assume_roundings(Value& value, double roundings, DType coarsest) {
  const auto count = static_cast<double>(value.data.count());
  const double typical = count == 0 ? 0 : norm_of(value.data) / std::sqrt(count);
  const double relative = std::max(rounding_of(coarsest), 4 * kUlp) * roundings;
  const Tensor data = convert(value.data, DType::f32);
  value.coarsest = coarsest;
  for (int64_t i = 0; i < data.count(); ++i) {
    const float x = data.as<float>()[i];
    const double error = relative * std::hypot(x, typical) / std::sqrt(2.0);
    value.error.as<float>()[i] = std::isfinite(x) ? static_cast<float>(error) : 0;
  }
}

bool within_budget(const Value& value) {
  // A 16-bit rounding is known exactly. What f32 functions and sums lose is only estimated.
  const double headroom = value.coarsest == DType::f32 ? 6 : 3;
  return headroom * norm_of(value.error) <= tolerance_of(value.coarsest) * norm_of(value.data);
}

}  // namespace tinyfuse::fuzz
