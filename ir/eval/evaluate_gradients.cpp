// Evaluates attention's backward pass, and the log-sum-exp that it starts from.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "ir/eval/evaluate_ops.h"

namespace tinyfuse::cpu {
namespace {

// Calls visit(row, all, kept) for each row of a dense f32 array of [..., queries, keys]. `kept` is
// the part of it that lies in the node's band.
template <class Visit>
void for_each_band(const Node& node, const Bindings& sizes, const Array& pairs, Visit visit) {
  const int64_t queries = pairs.shape[pairs.rank() - 2];
  const int64_t keys = pairs.shape.back();
  const int64_t low = node.band.low ? evaluate(*node.band.low, sizes) : -kUnbounded;
  const int64_t high = node.band.high ? evaluate(*node.band.high, sizes) : kUnbounded;
  const Tensor tensor = to_tensor(pairs);
  for (int64_t row = 0; row * keys < tensor.count(); ++row) {
    const std::span<float> all(tensor.as<float>() + row * keys, keys);
    const int64_t begin = std::clamp<int64_t>(row % queries + low, 0, keys);
    const int64_t end = std::clamp<int64_t>(row % queries + high + 1, begin, keys);
    visit(row, all, all.subspan(begin, end - begin));
  }
}

// A copy in which the pairs outside the band are zeros.
Array within_band(const Node& node, const Bindings& sizes, const Array& pairs) {
  Array result = dense_copy(pairs, DType::f32);
  for_each_band(node, sizes, result, [](int64_t, std::span<float> all, std::span<float> kept) {
    std::fill(all.data(), kept.data(), 0.0f);
    std::fill(kept.data() + kept.size(), all.data() + all.size(), 0.0f);
  });
  return result;
}

Array combined(Pointwise function, const Array& pairs, Array other) {
  if (other.rank() < pairs.rank()) {  // one value for each query
    other.shape = pairs.shape;
    other.strides.push_back(0);
  }
  return pointwise(function, std::array{cast(pairs, DType::f32), std::move(other)}, DType::f32);
}

}  // namespace

Array log_sum_exp(const Node& attention, const Bindings& sizes, const Array& logits) {
  const Tensor result = Tensor::zeros(DType::f32, {logits.shape.begin(), logits.shape.end() - 1});
  std::fill_n(result.as<float>(), result.count(), -INFINITY);
  const auto sum_row = [&](int64_t row, std::span<float>, std::span<float> kept) {
    double top = -INFINITY;
    for (const float logit : kept) top = logit > top || std::isnan(logit) ? logit : top;
    double total = 0;
    for (const float logit : kept) total += std::exp(logit - top);
    const double of_masked_row = attention.zero_if_masked ? -INFINITY : NAN;
    result.set(row, top == -INFINITY ? of_masked_row : top + std::log(total));
  };
  for_each_band(attention, sizes, dense_copy(logits, DType::f32), sum_row);
  return array_of(result);
}

Array attention_backward(const Node& node, const Bindings& sizes, std::span<const Array> inputs) {
  using enum backward::Input;
  Array result = new_array(node.type.dtype, evaluate(node.shape(), sizes));
  if (inputs[kLogits].empty()) return result;
  const Array weights = pointwise(
      Pointwise::exp, std::array{combined(Pointwise::sub, inputs[kLogits], inputs[kLogSums])},
      DType::f32);
  int64_t column = 0;
  const auto append = [&](const Array& pairs, const Array& rows) {
    const Array kept = within_band(node, sizes, pairs);
    const int64_t first = std::exchange(column, column + rows.shape.back());
    copy(slice(result, result.rank() - 1, first, column),
         matmul(node.gradient == Gradient::queries ? kept : transposed(kept), rows, DType::f32));
  };
  if (node.gradient != Gradient::values) {
    const Array of_weights = matmul(inputs[kIncoming], transposed(inputs[kValues]), DType::f32);
    const Array of_logits =
        combined(Pointwise::mul, weights, combined(Pointwise::sub, of_weights, inputs[kDeltas]));
    append(combined(Pointwise::mul, of_logits, inputs[kSlopes]), inputs[kFactors]);
  }
  if (column < result.shape.back()) append(weights, inputs[kIncoming]);
  return result;
}

}  // namespace tinyfuse::cpu
