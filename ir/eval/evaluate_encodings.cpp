// Packs a weight's codes, scales and zero points as ir/encoding.h lays them out, and undoes that.
#include <cstring>

#include "ir/eval/evaluate_ops.h"

namespace tinyfuse::cpu {
namespace {

// Where a word of int4 has its code `i`.
int shift_of(int64_t i) { return static_cast<int>(i % 2 * 16 + i % 8 / 2 * 4); }

void pack_int4(const int8_t* codes, int64_t count, std::byte* to) {
  for (int64_t first = 0; first < count; first += 8) {
    uint32_t word = 0;
    for (int i = 0; i < 8; ++i) word |= ((codes[first + i] + 8U) & 15) << shift_of(i);
    std::memcpy(to + first / 2, &word, sizeof word);
  }
}

float code_at(Code code, const std::byte* codes, int64_t k) {
  if (code == Code::int8) return std::to_integer<int8_t>(codes[k]);
  if (code == Code::fp8) return from_fp8_bits(std::to_integer<uint8_t>(codes[k]));
  uint32_t word = 0;
  std::memcpy(&word, codes + k / 8 * 4, sizeof word);
  return static_cast<float>(word >> shift_of(k) & 15) - 8;
}

}  // namespace

Array encode(const Node& node, std::span<const Array> parts) {
  const WeightEncoding& encoding = node.encoding.value();
  const Tensor codes = to_tensor(parts[0]);
  const int64_t depth = codes.shape[1];
  Array result = new_array(DType::i8, evaluate(node.shape(), {}));
  for (int64_t column = 0; column < codes.shape[0]; ++column) {
    std::byte* to = result.run(column * result.strides[0], 1).first;
    if (codes.dtype == DType::f32) {
      for (int64_t k = 0; k < depth; ++k)
        to[k] = std::byte{fp8_bits(codes.as<float>()[column * depth + k])};
    } else if (encoding.code == Code::int4) {
      pack_int4(codes.as<int8_t>() + column * depth, depth, to);
    } else {
      std::memcpy(to, codes.as<int8_t>() + column * depth, depth);
    }
    to += depth * encoding.bits() / 8;
    for (const Array& part : parts.subspan(1)) {
      copy({part.dtype, to, 2}, part.run(column * part.strides[0], part.strides[1]), part.shape[1]);
      to += size_of(part.dtype);
    }
  }
  return result;
}

Tensor decode(const Node& weight, const Tensor& bytes) {
  const WeightEncoding& encoding = weight.encoding.value();
  const Tensor values = Tensor::zeros(DType::f32, evaluate(weight.shape(), {}));
  const int64_t depth = values.shape[1];
  std::vector<float> groups(2 * encoding.groups_in(depth));
  for (int64_t column = 0; column < values.shape[0]; ++column) {
    std::byte* codes = bytes.data.get() + column * bytes.shape[1];
    load({weight.type.dtype, codes + depth * encoding.bits() / 8, 1}, std::ssize(groups),
         groups.data());
    for (int64_t k = 0; k < depth; ++k) {
      float& value = values.as<float>()[column * depth + k] = code_at(encoding.code, codes, k);
      if (groups.empty()) continue;
      value = (value - groups[k / encoding.group * 2 + 1]) * groups[k / encoding.group * 2];
    }
  }
  return convert(values, weight.type.dtype);
}

}  // namespace tinyfuse::cpu
