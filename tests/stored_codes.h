// Makes up weights as a quantized checkpoint would have them.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "ir/encoding.h"
#include "ir/tensor.h"

namespace tinyfuse::testing {

// Adds random parts for each of these weights, and gives it the values that they stand for.
inline void store_as_codes(Tensors& weights, const StoredEncodings& encodings) {
  std::mt19937 random(1);
  for (const auto& [name, stored] : encodings) {
    const Tensor values = weights[name] = Tensor::zeros(DType::f32, weights.at(name).shape);
    const int64_t depth = values.shape[stored.depth_axis];
    const int64_t columns = values.count() / depth;
    const int64_t groups = (depth + stored.group - 1) / stored.group;
    const auto add = [&, &name = name](const char* suffix, DType dtype, int64_t width) {
      return weights[name + suffix] = Tensor::zeros(dtype, {columns, width});
    };
    auto* codes = add(StoredEncoding::kCodes, DType::i8, depth).as<int8_t>();
    auto* scales = add(StoredEncoding::kScales, DType::f32, groups).as<float>();
    auto* zeros = add(StoredEncoding::kZeros, DType::f32, groups).as<float>();
    const int most = stored.code == Code::int4 ? 8 : 128;
    const auto draw = [&](int below) { return static_cast<int>(random() % (2UL * below)) - below; };
    for (int64_t i = 0; i < columns * groups; ++i) {
      scales[i] = static_cast<float>((8 + draw(6)) / 8.0 / most / std::sqrt(depth));
      zeros[i] = static_cast<float>(stored.has_zeros ? draw(most) : 0);
    }
    std::vector<int32_t> order(depth);
    std::iota(order.begin(), order.end(), 0);
    if (!stored.order.empty()) {
      std::shuffle(order.begin(), order.end(), std::mt19937(stored.order.size()));
      weights[stored.order] = Tensor::zeros(DType::i32, {depth});
      std::ranges::copy(order, weights[stored.order].as<int32_t>());
    }
    for (int64_t i = 0; i < columns * depth; ++i) {
      codes[i] = static_cast<int8_t>(draw(most));
      if (stored.code == Code::fp8 && (codes[i] & 0x7f) == 0x7f) codes[i] = 0;  // and not NaN
      const float code =
          stored.code == Code::fp8 ? from_fp8_bits(codes[i]) : static_cast<float>(codes[i]);
      const int64_t column = i / depth;
      const int64_t group = column * groups + i % depth / stored.group;
      const int64_t k = order[i % depth];
      values.as<float>()[stored.depth_axis == 1 ? column * depth + k : k * columns + column] =
          (code - zeros[group]) * scales[group];
    }
  }
}

}  // namespace tinyfuse::testing
