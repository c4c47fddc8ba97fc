// Merges a low-rank update in f32, so that the sum is rounded only once, to the model's type.
#include "runtime/weights/low_rank.h"

#include "ir/eval/evaluate_ops.h"
#include "support/format.h"

namespace tinyfuse {

Tensor LowRankUpdate::added_to(const Tensor& weight) const {
  cpu::Array left = cpu::array_of(convert(b.load(), DType::f32));
  cpu::Array right = cpu::array_of(convert(a.load(), DType::f32));
  if (is_transposed) {
    std::swap(left, right);
    for (cpu::Array* factor : {&left, &right}) {
      std::swap(factor->shape[0], factor->shape[1]);
      std::swap(factor->strides[0], factor->strides[1]);
    }
  }
  Tensor merged = cpu::to_tensor(cpu::matmul(left, right, DType::f32));
  const Tensor base = convert(weight, DType::f32);
  auto* sums = merged.as<float>();
  for (int64_t i = 0, count = merged.count(); i < count; ++i)
    sums[i] = base.as<float>()[i] + static_cast<float>(scale) * sums[i];
  return merged;
}

std::string LowRankUpdate::hash() const {
  return fmt::format("+{}*{}{}*{}{}", scale, b.format, b.hash(), a.format, a.hash());
}

}  // namespace tinyfuse
