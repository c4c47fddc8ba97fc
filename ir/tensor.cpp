// Allocates host tensors, and reads and writes their elements.
#include "ir/tensor.h"

#include <algorithm>
#include <cstdlib>

#include "ir/array.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

cpu::Run element(const Tensor& tensor, int64_t offset) {
  return {tensor.dtype, tensor.data.get() + offset * size_of(tensor.dtype), 1};
}

}  // namespace

Tensor Tensor::zeros(DType dtype, std::vector<int64_t> shape) {
  Tensor tensor{dtype, std::move(shape), nullptr};
  int64_t bytes = std::ranges::count(tensor.shape, 0) > 0 ? 0 : size_of(dtype);
  bool fits = true;
  for (const int64_t extent : tensor.shape) {
    if (extent < 0) fail("{} has a negative size", to_string(tensor.type()));
    fits = fits && !__builtin_mul_overflow(bytes, extent, &bytes);
  }
  // calloc leaves a large block to the kernel's zero pages, so the unused part of a cache is free.
  void* memory = fits ? std::calloc(std::max<int64_t>(bytes, 1), 1) : nullptr;
  if (memory == nullptr) fail("there is not enough memory for {}", to_string(tensor.type()));
  tensor.data = {static_cast<std::byte*>(memory), [](std::byte* block) { std::free(block); }};
  return tensor;
}

int64_t Tensor::count() const {
  uint64_t product = 1;  // unsigned, as the other sizes of an empty tensor may overflow
  for (const int64_t extent : shape) product *= extent;
  return static_cast<int64_t>(product);
}

Scalar Tensor::get(int64_t offset) const {
  const auto read = [&](auto value) {
    cpu::load(element(*this, offset), 1, &value);
    return Scalar(value);
  };
  return is_float(dtype) ? read(0.0) : read(int64_t{0});
}

void Tensor::set(int64_t offset, const Scalar& value) const {
  std::visit([&](auto number) { cpu::store(element(*this, offset), 1, &number); }, value);
}

Tensor convert(const Tensor& tensor, DType to) {
  if (tensor.dtype == to) return tensor;
  return cpu::to_tensor(cpu::dense_copy(cpu::array_of(tensor), to));
}

}  // namespace tinyfuse
