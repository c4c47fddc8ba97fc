// Lists the core ops, and lowers those that compute: pointwise ops, reductions and composites.
#include "ir/read/read_ops.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numbers>

#include "ir/read/read_limits.h"
#include "support/error.h"
#include "support/json.h"
#include "support/work.h"

namespace tinyfuse::reader {
namespace {

std::optional<std::string> text_named(const std::string& name, const Lookup& lookup) {
  try {
    const Value value = lookup(name);
    const auto* text = std::get_if<std::string>(&value);
    return text ? std::optional(*text) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Operand tensor_operand(NodeId x) { return {x, {}, "the operand"}; }
Operand number_operand(Value number) { return {-1, std::move(number), ""}; }

// The type of the tensors among `operands`. With none it is f32, or bool for true and false.
DType shared_dtype(const Call& call, std::span<const Operand> operands) {
  const Operand* first = nullptr;
  bool all_bools = true;
  for (const Operand& operand : operands) {
    all_bools = all_bools && std::holds_alternative<bool>(operand.number);
    if (!operand.is_tensor()) continue;
    if (first == nullptr) first = &operand;
    if (call.builder[first->node].type.dtype != call.builder[operand.node].type.dtype) {
      fail("types differ: {} and {}. Cast one of them.", call.describe(*first),
           call.describe(operand));
    }
  }
  if (first != nullptr) return call.builder[first->node].type.dtype;
  return all_bools ? DType::boolean : DType::f32;
}

// A pointwise op with broadcasting.
NodeId combine(const Call& call, Pointwise function, const std::vector<Operand>& operands) {
  const size_t conditions = function == Pointwise::where ? 1 : 0;
  if (conditions == 1 && shared_dtype(call, std::span(operands).first(1)) != DType::boolean) {
    fail("the condition must be bool, but {}. Compare it or cast it.", call.describe(operands[0]));
  }
  const DType dtype = shared_dtype(call, std::span(operands).subspan(conditions));
  if (!accepts(function, dtype)) {
    fail("it does not take {}: {}. Cast to {} first.", name_of(dtype), call.describe_operands(),
         info_of(function).accepts == Accepts::bools ? "bool" : "a type such as f32");
  }
  Shape shape;
  for (const Operand& operand : operands) {
    if (!operand.is_tensor()) continue;
    const std::optional<Shape> wider = broadcast_shapes(call, shape, call.shape_of(operand.node));
    if (!wider) {
      fail("shapes do not broadcast: {}. From the last axis, sizes must be equal or 1.",
           call.describe_operands());
    }
    shape = *wider;
  }
  check_limits({dtype, shape});
  std::vector<NodeId> inputs;
  for (const Operand& operand : operands) {
    const DType own = inputs.size() < conditions ? DType::boolean : dtype;
    inputs.push_back(operand.is_tensor() ? broadcast_to(call.builder, operand.node, shape)
                                         : fill(call.builder, operand.number, {own, shape}));
  }
  return call.builder.pointwise(function, inputs);
}

// The arithmetic that composite ops are written in. It is all f32.
struct Math {
  const Call& call;

  Operand operator()(Pointwise function, const Operand& x) const {
    return tensor_operand(combine(call, function, {x}));
  }
  Operand operator()(Pointwise function, const Operand& a, const Operand& b) const {
    return tensor_operand(combine(call, function, {a, b}));
  }

  DType dtype() const { return shared_dtype(call, call.operands); }

  Operand input(int k) const {
    if (!is_float(dtype())) fail("it takes floats, but {}. Cast to f32.", call.describe_operands());
    if (k > 0 && !call.operands[k].is_tensor()) return call.operands[k];
    return tensor_operand(call.builder.cast(call.tensor(k), DType::f32));
  }
  NodeId result(const Operand& y) const { return call.builder.cast(y.node, dtype()); }

  int rank(const Operand& x) const { return call.builder[x.node].type.rank(); }
  Operand keep(const Operand& reduced, int axis) const {
    return tensor_operand(insert_axis(call.builder, reduced.node, axis));
  }
  Operand reduce(Reduction reduction, const Operand& x, int axis) const {
    return tensor_operand(call.builder.reduce(reduction, x.node, axis));
  }
  Operand mean(const Operand& x, int axis) const {
    const Size count = call.shape_of(x.node)[axis];
    return (*this)(Pointwise::div, reduce(Reduction::sum, x, axis), number_operand(count));
  }
};

NodeId lower_cast(const Call& call) {
  const DType dtype = read_dtype(call.json.at("dtype"), call.lookup);
  const Operand& x = call.operands[0];
  // A whole number goes by way of i64, since f32 would round it.
  const bool whole =
      std::holds_alternative<int64_t>(x.number) || std::holds_alternative<Size>(x.number);
  return call.builder.cast(whole ? fill(call.builder, x.number, {DType::i64, {}}) : call.tensor(0),
                           dtype);
}

template <Reduction reduction>
NodeId lower_reduce(const Call& call) {
  Builder& builder = call.builder;
  NodeId x = call.tensor(0);
  const TensorType type = builder[x].type;
  const int axis = call.axis(-1, type.rank());
  if (reduction != Reduction::sum) {
    call.require(type.shape[axis] - 1,
                 fmt::format("axis {} must not be empty: {}.", axis, call.describe_operands()));
  }
  if (type.dtype == DType::boolean) {
    if (reduction == Reduction::sum) {
      fail("it takes numbers, but {}. Cast to i32 to count.", call.describe_operands());
    }
    x = builder.cast(x, DType::i32);
  }
  NodeId y = builder.reduce(reduction, x, axis);
  if (reduction != Reduction::argmax) y = builder.cast(y, type.dtype);
  return call.flag("keepdims") ? insert_axis(builder, y, axis) : y;
}

NodeId lower_cumsum(const Call& call) {
  const NodeId x = call.tensor(0);
  const TensorType type = call.builder[x].type;
  if (type.dtype == DType::boolean)
    fail("it takes numbers, but {}. Cast to i32 to count.", call.describe_operands());
  return call.builder.add(
      {.op = Op::scan, .type = type, .inputs = {x}, .axis = call.axis(-1, type.rank())});
}

NodeId lower_mean(const Call& call) {
  const Math math{call};
  const Operand x = math.input(0);
  const int axis = call.axis(-1, math.rank(x));
  const NodeId y = math.result(math.mean(x, axis));
  return call.flag("keepdims") ? insert_axis(call.builder, y, axis) : y;
}

template <bool logarithm>
NodeId lower_softmax(const Call& call) {
  const Math math{call};
  const Operand x = math.input(0);
  const int axis = call.axis(-1, math.rank(x));
  const Operand shifted =
      math(Pointwise::sub, x, math.keep(math.reduce(Reduction::max, x, axis), axis));
  const Operand e = math(Pointwise::exp, shifted);
  const Operand total = math.keep(math.reduce(Reduction::sum, e, axis), axis);
  return math.result(logarithm ? math(Pointwise::sub, shifted, math(Pointwise::log, total))
                               : math(Pointwise::div, e, total));
}

template <bool centred>
NodeId lower_norm(const Call& call) {
  const Math math{call};
  if (!call.json.find("eps")) fail("\"eps\" is missing. Give the model's own, such as 1e-5.");
  const double eps = to_number(call.attribute("eps"), "\"eps\"");
  if (!std::isfinite(eps) || eps < 0) fail("\"eps\" must be finite and at least 0, not {}.", eps);
  Operand x = math.input(0);
  const int axis = checked_axis(-1, math.rank(x));
  // The variance is taken after centring: a difference of squares cancels when the mean is large.
  if (centred) x = math(Pointwise::sub, x, math.keep(math.mean(x, axis), axis));
  const Operand variance = math.keep(math.mean(math(Pointwise::mul, x, x), axis), axis);
  const Operand normal =
      math(Pointwise::mul, x,
           math(Pointwise::rsqrt, math(Pointwise::add, variance, number_operand(eps))));
  const Operand scaled = math(Pointwise::mul, normal, math.input(1));
  return math.result(centred ? math(Pointwise::add, scaled, math.input(2)) : scaled);
}

NodeId lower_gelu(const Call& call) {
  const Math math{call};
  const Operand x = math.input(0);
  Operand curve;
  if (call.flag("approximate")) {
    const Operand cube = math(Pointwise::mul, math(Pointwise::mul, x, x), x);
    const Operand inner =
        math(Pointwise::add, x, math(Pointwise::mul, number_operand(0.044715), cube));
    curve = math(Pointwise::tanh,
                 math(Pointwise::mul, number_operand(std::sqrt(2 / std::numbers::pi)), inner));
  } else {
    curve = math(Pointwise::erf, math(Pointwise::mul, x, number_operand(1 / std::numbers::sqrt2)));
  }
  const Operand half = math(Pointwise::mul, number_operand(0.5), x);
  return math.result(math(Pointwise::mul, half, math(Pointwise::add, number_operand(1.0), curve)));
}

struct CoreOp {
  int arity;  // -1 for one or more
  Names attributes;
  std::function<NodeId(const Call&)> lower;
};

std::map<std::string, CoreOp> make_core_ops() {
  std::map<std::string, CoreOp> ops = {
      {"cast", {1, {"dtype"}, lower_cast}},
      {"gelu", {1, {"approximate"}, lower_gelu}},
      {"iota", {0, {"size"}, lower_iota}},
      {"reshape", {1, {"shape"}, lower_reshape}},
      {"broadcast", {1, {"shape"}, lower_broadcast}},
      {"transpose", {1, {"perm"}, lower_transpose}},
      {"slice", {1, {"axis", "start", "stop", "step"}, lower_slice}},
      {"concat", {-1, {"axis"}, lower_concat}},
      {"gather", {2, {"axis", "from_end"}, lower_gather}},
      {"scatter", {3, {"axis", "from_end", "accumulate", "any_order"}, lower_scatter}},
      {"cumsum", {1, {"axis"}, lower_cumsum}},
      {"reduce_sum", {1, {"axis", "keepdims"}, lower_reduce<Reduction::sum>}},
      {"reduce_max", {1, {"axis", "keepdims"}, lower_reduce<Reduction::max>}},
      {"reduce_min", {1, {"axis", "keepdims"}, lower_reduce<Reduction::min>}},
      {"argmax", {1, {"axis", "keepdims"}, lower_reduce<Reduction::argmax>}},
      {"reduce_mean", {1, {"axis", "keepdims"}, lower_mean}},
      {"matmul", {2, {}, lower_matmul}},
      {"softmax", {1, {"axis"}, lower_softmax<false>}},
      {"log_softmax", {1, {"axis"}, lower_softmax<true>}},
      {"layer_norm", {3, {"eps"}, lower_norm<true>}},
      {"rms_norm", {2, {"eps"}, lower_norm<false>}},
  };
  for (const PointwiseInfo& info : pointwise_table()) {
    const auto lower = [op = info.op](const Call& call) {
      return combine(call, op, call.operands);
    };
    ops[std::string(info.name)] = {info.arity, {}, lower};
  }
  return ops;
}

const std::map<std::string, CoreOp>& core_ops() {
  static const std::map<std::string, CoreOp> ops = make_core_ops();
  return ops;
}

// The range of a size when no symbol is 0. What holds only for empty tensors is a mistake.
Range range_when_not_empty(const Size& size) {
  Substitution positive;
  for (const auto& [name, symbol] : variables_of(size)) {
    const Range range = range_of(symbol);
    if (range.min == 0 && range.max > 0) positive[name] = Size::symbol(name, 1, range.max);
  }
  return range_of(substitute(size, positive));
}

}  // namespace

Value Call::attribute(const std::string& name) const {
  const Json* written = json.find(name);
  if (written == nullptr) return {};
  return with_error_context(in_quotes(name), [&] { return value_of(*written, "it", lookup); });
}

bool Call::flag(const std::string& name) const {
  return json.find(name) && to_bool(attribute(name), in_quotes(name));
}

int Call::axis(int fallback, int rank) const {
  return checked_axis(json.find("axis") ? to_integer(attribute("axis"), "\"axis\"") : fallback,
                      rank);
}

NodeId Call::tensor(int k) const {
  const Operand& operand = operands[k];
  if (operand.is_tensor()) return operand.node;
  return fill(builder, operand.number, {shared_dtype(*this, {&operand, 1}), {}});
}

std::string Call::describe(const Operand& operand) const {
  if (!operand.is_tensor()) return reader::describe(operand.number) + " is a number";
  return operand.name + " is " + to_string(builder[operand.node].type);
}

std::string Call::describe_operands() const {
  constexpr size_t kListed = 8;
  std::string text;
  for (size_t k = 0; k < std::min(operands.size(), kListed); ++k) {
    if (k > 0) text += k + 1 == operands.size() ? " and " : ", ";
    text += describe(operands[k]);
  }
  return operands.size() > kListed ? text + ", ..." : text;
}

void Call::require(const Size& nonnegative, const std::string& message) const {
  count_work(std::ssize(message) / 8);
  if (provably_le(0, nonnegative)) return;
  if (range_when_not_empty(nonnegative).max < 0) fail("{}", message);
  count_work(std::ssize(place) / 8);
  builder.graph.requirements.push_back({nonnegative, place + ": " + message});
}

void Call::require_equal(const Size& a, const Size& b, const std::string& message) const {
  require(a - b, message);
  require(b - a, message);
}

Names core_op_names() { return keys_of(core_ops()); }
Names attributes_of(const std::string& op) { return core_ops().at(op).attributes; }

NodeId lower_core_op(const std::string& op, const Call& call) {
  const CoreOp& core = core_ops().at(op);
  if (core.arity < 0 && call.operands.empty()) fail("it takes at least 1 operand in \"in\".");
  if (core.arity >= 0 && call.operands.size() != core.arity) {
    fail("it takes {}, but \"in\" has {}.", counted(core.arity, "operand"), call.operands.size());
  }
  if (op == "concat" || op == "matmul") shared_dtype(call, call.operands);
  if (op == "scatter") shared_dtype(call, std::array{call.operands[0], call.operands[2]});
  const NodeId result = core.lower(call);
  check_limits(call.builder[result].type);
  return result;
}

DType read_dtype(const Json& json, const Lookup& lookup) {
  std::string name = json.text("\"dtype\"");
  if (!find_dtype(name)) name = text_named(name, lookup).value_or(name);
  const std::optional<DType> dtype = find_dtype(name);
  if (!dtype)
    fail("unknown dtype {}. The types are f32, f16, bf16, i32, i64 and bool.", in_quotes(name));
  return *dtype;
}

Shape read_shape(const Json& json, const Lookup& lookup) {
  Shape shape;
  for (const Json& size : json.list("\"shape\"")) {
    const auto* text = size.get_if<std::string>();
    const std::string what = text ? "the size " + in_quotes(*text) : "a size";
    shape.push_back(to_size(value_of(size, what, lookup), what));
  }
  check_limits({DType::boolean, shape});
  return shape;
}

void check_limits(const TensorType& type) {
  if (type.rank() > kMaxRank) fail("rank {} is over the limit of {}.", type.rank(), kMaxRank);
  double least_bytes = size_of(type.dtype);
  for (const Size& size : type.shape) {
    check_complexity(size);
    least_bytes *= static_cast<double>(std::max<int64_t>(range_of(size).min, 1));
  }
  if (least_bytes > static_cast<double>(kMaxTensorBytes)) {
    fail("a tensor of shape {} is over the limit of {} TiB.", to_string(type.shape),
         kMaxTensorBytes >> 40);
  }
}

int checked_axis(int64_t axis, int rank) {
  if (rank == 0) fail("the operand is a scalar, which has no axis. Reshape it to [1].");
  if (axis < -rank || axis >= rank) {
    fail("axis {} is out of range for rank {}. Use {} to {}.", axis, rank, -rank, rank - 1);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

NodeId fill(Builder& builder, const Value& number, const TensorType& type) {
  if (const auto* flag = std::get_if<bool>(&number)) return builder.constant(int64_t{*flag}, type);
  if (const auto* size = std::get_if<Size>(&number)) {
    if (const auto constant = size->constant()) return fill(builder, *constant, type);
    if (type.dtype == DType::boolean) fail("the size {} is not a bool.", describe(number));
    return builder.index(*size, type);
  }
  if (is_float(type.dtype)) return builder.constant(to_number(number, "an operand"), type);
  const auto* real = std::get_if<double>(&number);
  if (real == nullptr || (std::floor(*real) == *real && std::abs(*real) < 0x1p63)) {
    const Scalar whole = to_integer(number, "an operand");
    if (convert(whole, type.dtype) == whole) return builder.constant(whole, type);
  }
  fail("{} is not a value of type {}, which the other operand has. Cast that operand first.",
       describe(number), name_of(type.dtype));
}

}  // namespace tinyfuse::reader
