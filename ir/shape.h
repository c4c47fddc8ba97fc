// Defines shapes, tensor types, and index maps between shapes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/dtype.h"
#include "ir/size/size.h"

namespace tinyfuse {

using Shape = std::vector<Size>;

// One position for each axis of a tensor. An index map is an Index into one tensor, written in
// the axis variables of another.
using Index = std::vector<Size>;

struct TensorType {
  DType dtype = DType::f32;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  bool operator==(const TensorType&) const = default;
};

Size element_count(const Shape& shape);
Size byte_count(const TensorType& type);
bool is_static(const Shape& shape);

// The variable of an axis is named "$0", "$1", ... Along an axis of size 1 the position is just 0.
std::string axis_name(int axis);
Index identity_index(const Shape& shape);

// The value of an index map, or of one expression in axis variables, at the position `at`.
Size apply_map(const Size& expression, const Index& at);
Index apply_map(const Index& map, const Index& at);

// Between an index and its row-major offset.
Size flatten(const Index& index, const Shape& shape);
Index unflatten(const Size& offset, const Shape& shape);

std::vector<Size> substitute(const std::vector<Size>& sizes, const Substitution& replacements);
std::vector<int64_t> evaluate(const std::vector<Size>& sizes, const Bindings& values);

std::string to_string(const std::vector<Size>& sizes);  // [batch, 12]
std::string to_string(const TensorType& type);          // f32[batch, 12]

}  // namespace tinyfuse
