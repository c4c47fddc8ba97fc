// Checks that a graph keeps the rules that ir/graph.h gives for each op.
#include <algorithm>
#include <utility>

#include "ir/graph.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

Shape without(Shape shape, int axis) {
  shape.erase(shape.begin() + axis);
  return shape;
}

bool has_axis(const TensorType& type, int axis) { return axis >= 0 && axis < type.rank(); }

// A product of [..., m, k] and [k, n] or [..., k, n].
bool multiplies(const Shape& left, const Shape& right, const Shape& result) {
  if (left.size() < 2 || (right.size() != 2 && right.size() != left.size())) return false;
  Shape expected = left;
  expected.back() = right.back();
  return result == expected && left.back() == right[right.size() - 2] &&
         std::equal(right.begin(), right.end() - 2, left.begin());
}

bool sums_into(DType operand, DType result) {
  return operand == result || (is_narrow(operand) && result == DType::f32);
}

// The integer operands of a gather or a write, which follow its first `skipped`.
bool positions_fit(const Node& node, const std::vector<TensorType>& in, size_t skipped,
                   const Shape& shape) {
  return in.size() == skipped + node.axes.size() && node.map.size() == in[0].shape.size() &&
         node.type.dtype == in[0].dtype &&
         std::all_of(node.axes.begin(), node.axes.end(),
                     [&](int axis) { return has_axis(in[0], axis); }) &&
         std::all_of(in.begin() + static_cast<int>(skipped), in.end(), [&](const TensorType& type) {
           return is_integer(type.dtype) && type.shape == shape;
         });
}

bool pointwise_fits(const Node& node, const std::vector<TensorType>& in) {
  const PointwiseInfo& info = info_of(node.function);
  if (in.size() != info.arity) return false;
  const DType dtype = in.back().dtype;
  for (size_t i = 0; i < in.size(); ++i) {
    const bool is_condition = node.function == Pointwise::where && i == 0;
    if (in[i] != TensorType{is_condition ? DType::boolean : dtype, node.shape()}) return false;
  }
  return accepts(node.function, dtype) &&
         node.type.dtype == (info.gives_bool ? DType::boolean : dtype);
}

bool concat_fits(const Node& node, const std::vector<TensorType>& in) {
  if (in.empty() || !has_axis(node.type, node.axis)) return false;
  Size total;
  for (const TensorType& part : in) {
    if (part.dtype != node.type.dtype || part.rank() != node.type.rank() ||
        without(part.shape, node.axis) != without(node.shape(), node.axis)) {
      return false;
    }
    total = total + part.shape[node.axis];
  }
  return total == node.shape()[node.axis];
}

// Checks what the packed form adds to scores or attention, and takes that from the operands.
bool unpack(const Node& node, std::vector<TensorType>& in) {
  if (in[1].rank() < 2 || in[0].rank() < 2 || in.back().rank() != 1) return false;
  const Size sequences = in.back().shape[0] - 1;
  bool agrees = in.back().dtype == DType::i32 &&
                (node.op == Op::scores || in[2] == TensorType{DType::i32, {sequences}});
  in.resize(2);
  if (in[1].rank() == in[0].rank()) {
    const Size longest = (node.op == Op::scores ? node.shape() : in[0].shape).back();
    return std::exchange(in[1].shape.end()[-2], longest) == in[0].shape.end()[-2] && agrees;
  }
  agrees = agrees && in[1].shape[0] == sequences;
  in[1].shape = without(in[1].shape, 0);
  return agrees;
}

bool encode_fits(const Node& node, const std::vector<TensorType>& in) {
  if (!node.encoding || in.size() != (node.encoding->group == 0 ? 1 : 3) || in[0].rank() != 2)
    return false;
  const WeightEncoding& encoding = *node.encoding;
  const int64_t depth = in[0].shape[1].constant().value_or(0);
  const bool rounds = encoding.code == Code::fp8 && in[0].dtype == DType::f32;
  if (!encoding.suits(depth) || (in[0].dtype != DType::i8 && !rounds)) return false;
  const TensorType groups{in.back().dtype, {in[0].shape[0], encoding.groups_in(depth)}};
  return node.type == encoding.stored_type({groups.dtype, in[0].shape}) &&
         (in.size() == 1 || (is_float(groups.dtype) && in[1] == groups && in[2] == groups));
}

bool backward_fits(const Node& node, const std::vector<TensorType>& in) {
  using enum backward::Input;
  const Gradient gradient = node.gradient;
  if (in.size() != (gradient == Gradient::values ? kIncoming : kFactors) + 1 ||
      in[kLogits].rank() < 2 || in[kIncoming].rank() < 2 || in.back().rank() < 2)
    return false;
  const Shape& pairs = in[kLogits].shape;
  const Shape queries = without(pairs, in[kLogits].rank() - 1);
  const Shape keys = without(pairs, in[kLogits].rank() - 2);
  const DType dtype = in[kIncoming].dtype;
  const auto rows_of = [&](Shape rows, const Size& columns) {
    rows.push_back(columns);
    return TensorType{dtype, rows};
  };
  const Size columns = in[kIncoming].shape.back();
  const Size last = in.back().shape.back();
  const bool by_query = gradient == Gradient::queries;
  const Size width = gradient == Gradient::keys_and_values ? last + columns : last;
  return is_float(in[kLogits].dtype) && sums_into(dtype, node.type.dtype) &&
         in[kLogSums] == TensorType{DType::f32, queries} &&
         in[kIncoming] == rows_of(queries, columns) &&
         node.shape() == rows_of(by_query ? queries : keys, width).shape &&
         (gradient == Gradient::values ||
          (in[kValues] == rows_of(keys, columns) && in[kDeltas] == in[kLogSums] &&
           in[kSlopes] == TensorType{DType::f32, pairs} &&
           in[kFactors] == rows_of(by_query ? keys : queries, last)));
}

bool fits(const Node& node, std::vector<TensorType> in) {
  const DType dtype = node.type.dtype;
  if (is_packed(node) && !unpack(node, in)) return false;
  if (node.encoding && node.op != Op::encode) {
    return node.op == Op::weight && in.empty() && is_float(dtype) && node.type.rank() == 2 &&
           node.encoding->suits(node.shape()[1].constant().value_or(0));
  }
  switch (node.op) {
    case Op::encode:
      return encode_fits(node, in);
    case Op::input:
    case Op::weight:
    case Op::state:
      return in.empty();
    case Op::constant:
      return in.empty() && std::holds_alternative<double>(node.value) == is_float(dtype);
    case Op::index:
      return in.empty() && node.map.size() == 1;
    case Op::pointwise:
      return pointwise_fits(node, in);
    case Op::cast:
      return in.size() == 1 && in[0].shape == node.shape();
    case Op::view:
      return in.size() == 1 && in[0].dtype == dtype && node.map.size() == in[0].shape.size();
    case Op::gather:
      return in.size() >= 2 && positions_fit(node, in, 1, node.shape());
    case Op::concat:
      return concat_fits(node, in);
    case Op::reduce:
      return in.size() == 1 && has_axis(in[0], node.axis) &&
             without(in[0].shape, node.axis) == node.shape() &&
             dtype == (node.reduction == Reduction::argmax ? DType::i64 : in[0].dtype);
    case Op::scan:
      return in.size() == 1 && in[0] == node.type && has_axis(in[0], node.axis) &&
             dtype != DType::boolean;
    case Op::scores:
      if (in.size() != 2 || in[1].rank() < 2 || in[1].rank() != in[0].rank()) return false;
      std::iter_swap(in[1].shape.end() - 1, in[1].shape.end() - 2);
      if (in[1].dtype == DType::f8) in[1].dtype = DType::f16;  // as which keys of FP8 are read
      [[fallthrough]];
    case Op::matmul:
      return in.size() == 2 && in[0].dtype == in[1].dtype && sums_into(in[0].dtype, dtype) &&
             multiplies(in[0].shape, in[1].shape, node.shape());
    case Op::attention:
      return (in.size() == 2 || in.size() == 3) && is_float(in[0].dtype) &&
             sums_into(in[1].dtype, dtype) && in[0].rank() == in[1].rank() &&
             multiplies(in[0].shape, in[1].shape, node.shape()) &&
             (in.size() == 2 ||
              in[2] == TensorType{DType::i32, {node.shape().begin(), node.shape().end() - 2}});
    case Op::log_sum_exp:
      return in.size() == 1 && in[0].rank() >= 2 &&
             node.type == TensorType{DType::f32, without(in[0].shape, in[0].rank() - 1)};
    case Op::attention_backward:
      return backward_fits(node, in);
    case Op::scatter:
    case Op::cache_write:
      return in.size() >= 2 && node.type == in[0] && in[1].dtype == dtype &&
             positions_fit(node, in, 2, in[1].shape);
  }
  return false;
}

}  // namespace

void verify(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    std::vector<TensorType> in;
    for (const NodeId input : node.inputs) {
      if (input < 0 || input >= id)
        internal_error("node %{} (\"{}\") reads a later node", id, node.name);
      in.push_back(graph[input].type);
    }
    if (fits(node, in)) continue;
    std::string operands;
    for (const TensorType& type : in) operands += " " + to_string(type);
    internal_error("node %{} (\"{}\", {}) cannot make {} from{}", id, node.name, name_of(node.op),
                   to_string(node.type), operands);
  }
  for (const Output& output : graph.outputs) {
    if (output.node < 0 || output.node >= graph.size())
      internal_error("output \"{}\" has no node", output.name);
  }
}

}  // namespace tinyfuse
