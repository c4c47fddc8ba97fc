// Defines tensors in host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ir/shape.h"

namespace tinyfuse {

// Dense, row-major and aligned to its element size. Copies share their elements.
struct Tensor {
  DType dtype = DType::f32;
  std::vector<int64_t> shape;
  std::shared_ptr<std::byte> data;

  static Tensor zeros(DType dtype, std::vector<int64_t> shape);

  int64_t count() const;
  size_t bytes() const { return count() * size_of(dtype); }
  TensorType type() const { return {dtype, {shape.begin(), shape.end()}}; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data.get());
  }

  // Slow but general access, by row-major offset. `set` converts as a cast does.
  Scalar get(int64_t offset) const;
  void set(int64_t offset, const Scalar& value) const;
};

using Tensors = std::map<std::string, Tensor>;

Tensor convert(const Tensor& tensor, DType to);  // shares the elements if the type is the same

}  // namespace tinyfuse
