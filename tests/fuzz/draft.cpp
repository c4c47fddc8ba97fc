// Adding inputs and nodes to a draft, and printing it as JSON.
#include "tests/fuzz/draft.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace tinyfuse::fuzz {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Scalar random_element(Random& random, DType dtype, Contents contents, double scale) {
  if (dtype == DType::boolean) return int64_t{random.between(0, 1)};
  if (contents == Contents::wild && random.chance(0.15)) {
    if (is_float(dtype)) {
      return random.choose({std::nan(""), kInfinity, -kInfinity, 0.0, -0.0, 3e38, -3e9, 65504.0,
                            2147483648.0, -1e19, 1e-6});
    }
    return random.choose<int64_t>(
        {INT64_MIN, INT64_MAX, INT32_MIN, INT32_MAX, 0, -1, 65537, 16777217, 0x123456789a});
  }
  if (is_integer(dtype) || contents == Contents::whole) {
    return int64_t{random.between(contents == Contents::positive ? 1 : -6, 6)};
  }
  if (contents == Contents::positive) return (0.5 + 2 * random.uniform()) * scale;
  double bell = -1.5;  // three uniform draws, which have a standard deviation of a half
  for (int i = 0; i < 3; ++i) bell += random.uniform();
  return 2 * bell * scale;
}

// An axis as a graph may write it: from either end, or not at all if it is the last.
std::string axis_attribute(Random& random, int axis, int rank) {
  if (axis == rank - 1 && random.chance(0.5)) return "";
  return fmt::format(R"("axis": {})", random.chance(0.5) ? axis : axis - rank);
}

}  // namespace

uint64_t Random::next() {
  uint64_t x = state += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

Value number(double value, DType dtype) {
  Value result = exact_value(Tensor::zeros(dtype, {}));
  result.data.set(0, value);
  result.json = std::isinf(value) ? fmt::format("\"{}\"", value) : fmt::format("{}", value);
  return result;
}

bool is_written(const Size& size) { return to_string(size).find('?') == std::string::npos; }

std::string json_of(const Size& size) {
  if (!is_written(size)) throw Unsafe();
  return size.constant() ? to_string(size) : '"' + to_string(size) + '"';
}

std::string json_of(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const Size& size : shape) sizes.push_back(json_of(size));
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

std::optional<Shape> broadcast_together(Shape a, const Shape& b) {
  if (a.size() < b.size()) a.insert(a.begin(), b.size() - a.size(), 1);
  for (size_t k = 0; k < b.size(); ++k) {
    Size& size = a[a.size() - b.size() + k];
    if (size == 1) size = b[k];
    if (b[k] != 1 && b[k] != size) return std::nullopt;
  }
  return a;
}

void maybe(Draft& draft, double probability, Value& x,
           const std::function<Value(Draft&, const Value&)>& step) {
  if (!draft.random.chance(probability)) return;
  for (int tries = 0; tries < 4; ++tries) {
    if (draft.attempt([&] { x = step(draft, x); })) return;
  }
}

Size Draft::symbol(int64_t value) {
  const std::string name = fmt::format("n{}", state.sizes.size());
  state.sizes[name] = value;
  cover("symbolic size");
  return Size::symbol(name);
}

Tensor Draft::random_tensor(DType dtype, const Shape& shape, Contents contents, double scale) {
  if (extent(element_count(shape)) > most_elements) throw Unsafe();
  Tensor data = Tensor::zeros(dtype, evaluate(shape, state.sizes));
  for (int64_t i = 0; i < data.count(); ++i) {
    data.set(i, random_element(random, dtype, contents, scale));
  }
  if (contents == Contents::wild) cover("extreme values");
  return data;
}

Value Draft::leaf(bool is_weight, const Shape& shape, const Tensor& data) {
  Tensors& tensors = is_weight ? state.weights : state.inputs;
  const std::string name = fmt::format("{}{}", is_weight ? 'w' : 'x', tensors.size());
  Value value = exact_value(data);
  value.json = '"' + name + '"';
  value.shape = shape;
  (is_weight ? state.weight_lines : state.input_lines)
      .push_back(fmt::format(R"({}: {{"dtype": "{}", "shape": {}}})", value.json,
                             name_of(data.dtype), json_of(shape)));
  tensors[name] = data;
  if (is_weight) cover("weight");
  if (!sealed) state.offered.push_back(value);
  return value;
}

Value Draft::input(const Shape& shape, const Tensor& data) { return leaf(false, shape, data); }

Value Draft::input(DType dtype, const Shape& shape, Contents contents, double scale) {
  return input(shape, random_tensor(dtype, shape, contents, scale));
}

Value Draft::parameter(double weight_probability, DType dtype, const Shape& shape,
                       Contents contents, double scale) {
  const bool is_weight = is_static(shape) && random.chance(weight_probability);
  return leaf(is_weight, shape, random_tensor(dtype, shape, contents, scale));
}

Value Draft::add(const Operation& operation, Shape shape) {
  if (shape.size() > 6 || std::abs(extent(element_count(shape))) > most_elements) throw Unsafe();
  Value y = (sealed ? evaluate_only : evaluate_with_error)(operation, state.sizes);
  if (!within_budget(y)) throw Unsafe();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != kUnwritten) continue;
    const std::string name = fmt::format("?{}", state.sizes.size());
    state.sizes[name] = y.data.shape[axis];
    shape[axis] = Size::symbol(name);
  }
  y.shape = std::move(shape);
  y.json = fmt::format("\"v{}\"", state.node_lines.size());

  std::vector<std::string> operands;
  for (const Value& operand : operation.operands) {
    operands.push_back(operand.json);
    state.used.insert(operand.json);
  }
  state.node_lines.push_back(fmt::format(
      R"({{"out": {}, "op": "{}", "in": [{}]{}{}}})", y.json, operation.op,
      fmt::join(operands, ", "), operation.attributes.empty() ? "" : ", ", operation.attributes));
  cover(operation.op);
  cover(std::string(name_of(y.dtype())));
  if (y.data.count() == 0) cover("size 0");
  if (!sealed) state.offered.push_back(y);
  return y;
}

Value Draft::apply(const std::string& op, const std::vector<Value>& operands) {
  Shape shape;
  for (const Value& operand : operands) {
    const std::optional<Shape> wider = broadcast_together(shape, operand.shape);
    if (!wider) throw Unsafe();
    shape = *wider;
  }
  return add({op, operands}, shape);
}

Value Draft::apply(const std::string& op, const Value& x, double value) {
  return apply(op, {x, number(value, x.dtype())});
}

Value Draft::cast(const Value& x, DType dtype) {
  return add({"cast", {x}, fmt::format(R"("dtype": "{}")", name_of(dtype))}, x.shape);
}

Value Draft::iota(const Size& size) {
  return add({"iota", {}, R"("size": )" + json_of(size)}, {size});
}

Value Draft::reshape(const Value& x, const Shape& shape) {
  Shape written = shape;
  Shape result = shape;
  if (!shape.empty() && x.data.count() > 0) {
    auto inferred = std::ranges::find_if_not(written, is_written);
    if (inferred == written.end() && !sealed && random.chance(0.3)) {
      inferred = written.begin() + random.between(0, static_cast<int>(shape.size()) - 1);
    }
    if (inferred != written.end()) {
      if (!is_static(shape)) result[inferred - written.begin()] = kUnwritten;
      *inferred = -1;
      cover("reshape: -1");
    }
  }
  return add({"reshape", {x}, R"("shape": )" + json_of(written)}, result);
}

Value Draft::broadcast(const Value& x, const Shape& shape) {
  return add({"broadcast", {x}, R"("shape": )" + json_of(shape)}, shape);
}

Value Draft::transpose(const Value& x, const std::vector<int>& permutation) {
  Shape shape;
  for (const int axis : permutation) shape.push_back(x.shape[axis]);
  return add({"transpose", {x}, fmt::format(R"("perm": [{}])", fmt::join(permutation, ", "))},
             shape);
}

Value Draft::swap_last_axes(const Value& x) {
  std::vector<int> permutation(x.rank());
  std::iota(permutation.begin(), permutation.end(), 0);
  std::swap(permutation.back(), permutation[x.rank() - 2]);
  return transpose(x, permutation);
}

Value Draft::slice(const Value& x, int axis, int64_t start, int64_t stop, int64_t step) {
  Shape shape = x.shape;
  shape[axis] = (stop - start + step - 1) / step;
  std::string attributes = fmt::format(R"("axis": {}, "start": {}, "stop": {})", axis, start, stop);
  if (step != 1) attributes += fmt::format(R"(, "step": {})", step);
  return add({"slice", {x}, attributes}, shape);
}

Value Draft::concat(const std::vector<Value>& parts, int axis) {
  Shape shape = parts[0].shape;
  shape[axis] = 0;
  for (const Value& part : parts) shape[axis] = shape[axis] + part.shape[axis];
  return add({"concat", parts, axis == 0 ? "" : fmt::format(R"("axis": {})", axis)}, shape);
}

Value Draft::reduce(const std::string& op, const Value& x, int axis, bool keepdims) {
  if (x.data.shape[axis] == 0 && op != "reduce_sum" && op != "reduce_mean") throw Unsafe();
  std::string attributes = axis_attribute(random, axis, x.rank());
  if (keepdims || random.chance(0.2)) {
    attributes += fmt::format(R"({}"keepdims": {})", attributes.empty() ? "" : ", ", keepdims);
  }
  Shape shape = x.shape;
  shape[axis] = 1;
  if (!keepdims) shape.erase(shape.begin() + axis);
  if (axis != x.rank() - 1) cover("reduction: outer axis");
  return add({op, {x}, attributes}, shape);
}

Value Draft::softmax(const std::string& op, const Value& x, int axis) {
  if (x.data.shape[axis] == 0) throw Unsafe();
  return add({op, {x}, axis_attribute(random, axis, x.rank())}, x.shape);
}

Value Draft::matmul(const Value& a, const Value& b) {
  const auto leading = [](const Value& x) {
    return Shape(x.shape.begin(), x.shape.end() - std::min(x.rank(), 2));
  };
  std::optional<Shape> shape = broadcast_together(leading(a), leading(b));
  if (!shape) throw Unsafe();
  if (a.rank() > 1) shape->push_back(a.shape[a.rank() - 2]);
  if (b.rank() > 1) shape->push_back(b.shape.back());
  return add({"matmul", {a, b}}, *shape);
}

bool Draft::attempt(const std::function<void()>& step) {
  State before = state;
  try {
    step();
    return true;
  } catch (const Unsafe&) {
    state = std::move(before);
    sealed = false;
    return false;
  }
}

RandomCase Draft::finish() {
  for (const Value& value : state.offered) {
    const auto is_same = [&](const Value& output) { return output.json == value.json; };
    if (std::ranges::any_of(state.outputs, is_same)) continue;
    const bool is_node = value.json[1] == 'v';
    if (is_node && !state.used.contains(value.json)) {
      state.outputs.push_back(value);
    } else if (random.chance(is_node ? 0.06 : 0.01)) {
      state.outputs.push_back(value);
      cover(is_node ? "output with users" : "input as output");
    }
  }
  RandomCase test{.nodes = static_cast<int>(state.node_lines.size()),
                  .inputs = state.inputs,
                  .weights = state.weights,
                  .fuses_attention = fuses_attention,
                  .covers = state.covers};
  std::vector<std::string> outputs;
  for (const Value& value : state.outputs) {
    outputs.push_back(value.json);
    const std::string name = value.json.substr(1, value.json.size() - 2);
    test.tolerances[name] = value.exact() ? 0 : tolerance_of(value.coarsest);
  }
  // Bounds let the compiler choose 32-bit offsets, so both kinds are tried.
  std::vector<std::string> bounds;
  for (const auto& [name, size] : state.sizes) {
    if (name[0] == '?' || random.chance(0.5)) continue;
    bounds.push_back(fmt::format(R"("{}": {{"max": {}}})", name, 2 * size + 1));
  }
  test.graph_json = fmt::format(
      "{{\n  \"format\": 1,\n  \"symbols\": {{{}}},\n  \"inputs\": {{\n    {}\n  }},\n"
      "  \"weights\": {{\n    {}\n  }},\n  \"nodes\": [\n    {}\n  ],\n  \"outputs\": [{}]\n}}\n",
      fmt::join(bounds, ", "), fmt::join(state.input_lines, ",\n    "),
      fmt::join(state.weight_lines, ",\n    "), fmt::join(state.node_lines, ",\n    "),
      fmt::join(outputs, ", "));
  return test;
}

}  // namespace tinyfuse::fuzz
