// Does arithmetic on shapes and index maps.
#include "ir/shape.h"

#include <algorithm>

#include "ir/size/size_cache.h"

namespace tinyfuse {
namespace {

Substitution axes_at(const Index& at) {
  Substitution replacements;
  for (int axis = 0; axis < at.size(); ++axis) replacements[axis_name(axis)] = at[axis];
  return replacements;
}

}  // namespace

Size element_count(const Shape& shape) {
  Size count = 1;
  for (const Size& size : shape) count = count * size;
  return count;
}

Size byte_count(const TensorType& type) { return element_count(type.shape) * size_of(type.dtype); }

bool is_static(const Shape& shape) {
  return std::all_of(shape.begin(), shape.end(),
                     [](const Size& size) { return size.constant().has_value(); });
}

std::string axis_name(int axis) { return "$" + std::to_string(axis); }

Index identity_index(const Shape& shape) {
  // Through the cache, equal positions are one object, which later lookups compare at a glance.
  const auto position = [](const Size& axis, const Size& extent) {
    return Size::index(axis_name(static_cast<int>(axis.constant().value())), extent);
  };
  Index index;
  index.reserve(shape.size());
  for (int axis = 0; axis < shape.size(); ++axis)
    index.push_back(cached(position, axis, shape[axis]));
  return index;
}

Size apply_map(const Size& expression, const Index& at) {
  return substitute(expression, axes_at(at));
}
Index apply_map(const Index& map, const Index& at) { return substitute(map, axes_at(at)); }

Size flatten(const Index& index, const Shape& shape) {
  Size offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) offset = offset * shape[axis] + index[axis];
  return offset;
}

Index unflatten(const Size& offset, const Shape& shape) {
  Index index(shape.size());
  // The first axis with a choice takes all that is left, so that it needs no remainder.
  const auto first =
      std::find_if(shape.begin(), shape.end(), [](const Size& size) { return size != 1; }) -
      shape.begin();
  Size rest = offset;
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= first; --axis) {
    index[axis] = axis == first ? rest : mod(rest, shape[axis]);
    if (axis != first) rest = floor_div(rest, shape[axis]);
  }
  return index;
}

std::vector<Size> substitute(const std::vector<Size>& sizes, const Substitution& replacements) {
  std::vector<Size> result;
  result.reserve(sizes.size());
  for (const Size& size : sizes) result.push_back(substitute(size, replacements));
  return result;
}

std::vector<int64_t> evaluate(const std::vector<Size>& sizes, const Bindings& values) {
  std::vector<int64_t> result;
  result.reserve(sizes.size());
  for (const Size& size : sizes) result.push_back(evaluate(size, values));
  return result;
}

std::string to_string(const std::vector<Size>& sizes) {
  std::string text;
  for (const Size& size : sizes) text += (text.empty() ? "" : ", ") + to_string(size);
  return "[" + text + "]";
}

std::string to_string(const TensorType& type) {
  return std::string(name_of(type.dtype)) + to_string(type.shape);
}

}  // namespace tinyfuse
