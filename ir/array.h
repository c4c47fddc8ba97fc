// Defines the evaluator's values, which are strided views of tensors, and the loops over them.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ir/tensor.h"

namespace tinyfuse::cpu {

using Extents = std::vector<int64_t>;

// Elements that lie a fixed distance apart.
struct Run {
  DType dtype;
  std::byte* first;
  int64_t stride;  // in elements

  Run from(int64_t i) const { return {dtype, first + i * stride * size_of(dtype), stride}; }
};

// A broadcast axis has stride 0, and a reversed one a negative stride.
struct Array {
  DType dtype = DType::f32;
  Extents shape;
  Extents strides;  // in elements
  std::shared_ptr<std::byte> storage;
  int64_t offset = 0;  // of the element at position zero

  int rank() const { return static_cast<int>(shape.size()); }
  bool empty() const;
  bool varies_along(int axis) const { return shape[axis] > 1 && strides[axis] != 0; }
  Run run(int64_t at, int64_t stride) const {
    return {dtype, storage.get() + (offset + at) * size_of(dtype), stride};
  }
};

Array array_of(const Tensor& tensor);
Array new_array(DType dtype, const Extents& shape);  // dense zeros
bool is_dense(const Array& array);
Tensor to_tensor(const Array& array);  // copies only if it is not dense

// Work on a broadcast is done once: on the distinct shape, which has 1 along the axes where none
// of the arrays varies. `with_shape` shrinks an array to that shape, or stretches it back.
Extents distinct_shape(std::span<const Array> arrays);
Array with_shape(Array array, const Extents& shape);
Array drop_axis(Array array, int axis);  // its position 0
Array slice(Array array, int axis, int64_t begin, int64_t end);

// Steps the first `axes` entries of `position` in row-major order. False once they wrap to zeros.
bool advance(Extents& position, const Extents& shape, int axes);
int64_t offset_at(const Extents& position, const Extents& strides);

// Covers arrays of one shape with runs, one from each array, in an order that suits the cache.
inline constexpr int64_t kLongestRun = 512;
void for_each_run(std::span<const Array> arrays,
                  const std::function<void(std::span<const Run>, int64_t count)>& visit);

// T is float, double or int64_t. Only integers and bools load as int64_t. Storing is a cast.
template <class T>
void load(const Run& run, int64_t count, T* values);
template <class T>
void store(const Run& run, int64_t count, const T* values);

// These cast if the types differ.
void copy(const Run& to, const Run& from, int64_t count);
void copy(const Array& to, const Array& from);
Array dense_copy(const Array& array, DType dtype);

}  // namespace tinyfuse::cpu
