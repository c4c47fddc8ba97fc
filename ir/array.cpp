// Walks, converts and copies strided arrays.
#include "ir/array.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <type_traits>

namespace tinyfuse::cpu {
namespace {

constexpr int64_t kTile = 64;  // the side of the squares in which a transpose is walked

// A loop over several arrays at once.
struct Loop {
  int64_t extent;
  Extents strides;  // one for each array
};

// The fewest loops that cover the arrays, outermost first. There are always at least two.
std::vector<Loop> merged_loops(std::span<const Array> arrays) {
  std::vector<Loop> loops;
  for (int axis = 0; axis < arrays[0].rank(); ++axis) {
    Loop loop{arrays[0].shape[axis], {}};
    if (loop.extent == 1) continue;
    bool continues = !loops.empty();
    for (size_t i = 0; i < arrays.size(); ++i) {
      loop.strides.push_back(arrays[i].strides[axis]);
      continues = continues && loops.back().strides[i] == loop.strides[i] * loop.extent;
    }
    if (continues) {
      loop.extent *= loops.back().extent;
      loops.pop_back();
    }
    loops.push_back(std::move(loop));
  }
  while (loops.size() < 2) loops.insert(loops.begin(), {1, Extents(arrays.size(), 0)});
  return loops;
}

// If some array is contiguous along an outer loop only, moves that loop next to the innermost.
bool arrange_for_transpose(std::vector<Loop>& loops) {
  for (size_t i = 0; i < loops.back().strides.size(); ++i) {
    if (std::abs(loops.back().strides[i]) <= 1) continue;
    for (size_t outer = 0; outer + 1 < loops.size(); ++outer) {
      if (loops[outer].strides[i] != 1) continue;
      std::swap(loops[outer], loops[loops.size() - 2]);
      return true;
    }
  }
  return false;
}

template <class Stored, class T, class Decode>
void load_as(const Run& run, int64_t count, T* values, Decode decode) {
  const auto* from = reinterpret_cast<const Stored*>(run.first);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<T>(decode(from[i * run.stride]));
}

template <class Stored, class T, class Encode>
void store_as(const Run& run, int64_t count, const T* values, Encode encode) {
  auto* to = reinterpret_cast<Stored*>(run.first);
  for (int64_t i = 0; i < count; ++i) to[i * run.stride] = static_cast<Stored>(encode(values[i]));
}

template <class Word>
void copy_words(const Run& to, const Run& from, int64_t count) {
  auto* target = reinterpret_cast<Word*>(to.first);
  const auto* source = reinterpret_cast<const Word*>(from.first);
  if (to.stride == 1 && from.stride == 1) {
    std::memcpy(target, source, count * sizeof(Word));
    return;
  }
  for (int64_t i = 0; i < count; ++i) target[i * to.stride] = source[i * from.stride];
}

template <class T>
void copy_through(const Run& to, const Run& from, int64_t count) {
  std::array<T, kLongestRun> values;
  for (int64_t done = 0; done < count; done += kLongestRun) {
    const int64_t part = std::min(kLongestRun, count - done);
    load(from.from(done), part, values.data());
    store(to.from(done), part, values.data());
  }
}

Extents dense_strides(const Extents& shape) {
  Extents strides(shape.size(), 0);
  if (std::ranges::count(shape, 0) > 0) return strides;
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

}  // namespace

bool Array::empty() const { return std::ranges::count(shape, 0) > 0; }

Array array_of(const Tensor& tensor) {
  return {tensor.dtype, tensor.shape, dense_strides(tensor.shape), tensor.data};
}

Array new_array(DType dtype, const Extents& shape) { return array_of(Tensor::zeros(dtype, shape)); }

bool is_dense(const Array& array) {
  if (array.empty()) return true;
  int64_t stride = 1;
  for (int axis = array.rank(); axis-- > 0;) {
    if (array.shape[axis] != 1 && array.strides[axis] != stride) return false;
    stride *= array.shape[axis];
  }
  return true;
}

Tensor to_tensor(const Array& array) {
  const Array dense = is_dense(array) ? array : dense_copy(array, array.dtype);
  return {dense.dtype, dense.shape, {dense.storage, dense.run(0, 1).first}};
}

Extents distinct_shape(std::span<const Array> arrays) {
  Extents shape = arrays[0].shape;
  for (int axis = 0; axis < arrays[0].rank(); ++axis) {
    const auto varies = [&](const Array& array) { return array.varies_along(axis); };
    if (shape[axis] > 1 && std::ranges::none_of(arrays, varies)) shape[axis] = 1;
  }
  return shape;
}

Array with_shape(Array array, const Extents& shape) {
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (array.shape[axis] == 1) array.strides[axis] = 0;
  }
  array.shape = shape;
  return array;
}

Array slice(Array array, int axis, int64_t begin, int64_t end) {
  array.offset += begin * array.strides[axis];
  array.shape[axis] = end - begin;
  return array;
}

Array drop_axis(Array array, int axis) {
  array.shape.erase(array.shape.begin() + axis);
  array.strides.erase(array.strides.begin() + axis);
  return array;
}

bool advance(Extents& position, const Extents& shape, int axes) {
  for (int axis = axes; axis-- > 0;) {
    if (++position[axis] < shape[axis]) return true;
    position[axis] = 0;
  }
  return false;
}

int64_t offset_at(const Extents& position, const Extents& strides) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < position.size(); ++axis) offset += position[axis] * strides[axis];
  return offset;
}

void for_each_run(std::span<const Array> arrays,
                  const std::function<void(std::span<const Run>, int64_t)>& visit) {
  if (arrays[0].empty()) return;
  std::vector<Loop> loops = merged_loops(arrays);
  const bool transposes = arrange_for_transpose(loops);
  const int64_t height = transposes ? kTile : 1;
  const int64_t width = transposes ? kTile : kLongestRun;
  const Loop& rows = loops[loops.size() - 2];
  const Loop& columns = loops.back();

  Extents tiles;  // how many along each loop
  for (const Loop& loop : loops) tiles.push_back(loop.extent);
  tiles[tiles.size() - 2] = (rows.extent + height - 1) / height;
  tiles.back() = (columns.extent + width - 1) / width;

  std::vector<Run> edges(arrays.size());  // the first column of the tile
  std::vector<Run> runs(arrays.size());
  Extents tile(tiles.size(), 0);
  do {
    const int64_t top = tile[tile.size() - 2] * height;
    const int64_t left = tile.back() * width;
    for (size_t i = 0; i < arrays.size(); ++i) {
      int64_t corner = top * rows.strides[i] + left * columns.strides[i];
      for (size_t k = 0; k + 2 < loops.size(); ++k) corner += tile[k] * loops[k].strides[i];
      edges[i] = arrays[i].run(corner, rows.strides[i]);
    }
    for (int64_t row = 0; row < std::min(height, rows.extent - top); ++row) {
      for (size_t i = 0; i < arrays.size(); ++i) {
        runs[i] = {edges[i].dtype, edges[i].from(row).first, columns.strides[i]};
      }
      visit(runs, std::min(width, columns.extent - left));
    }
  } while (advance(tile, tiles, static_cast<int>(tiles.size())));
}

template <class T>
void load(const Run& run, int64_t count, T* values) {
  switch (run.dtype) {
    case DType::f32:
      return load_as<float>(run, count, values, std::identity());
    case DType::f16:
      return load_as<uint16_t>(run, count, values, from_f16_bits);
    case DType::bf16:
      return load_as<uint16_t>(run, count, values, from_bf16_bits);
    case DType::f8:
      return load_as<uint8_t>(run, count, values, from_fp8_bits);
    case DType::i32:
      return load_as<int32_t>(run, count, values, std::identity());
    case DType::i64:
      return load_as<int64_t>(run, count, values, std::identity());
    case DType::i8:
      return load_as<int8_t>(run, count, values, [](int8_t value) { return +value; });
    case DType::boolean:
      return load_as<uint8_t>(run, count, values, [](uint8_t byte) { return byte != 0; });
  }
}

template <class T>
void store(const Run& run, int64_t count, const T* values) {
  const auto to_float = [](T value) { return static_cast<float>(value); };
  const auto to_integer = [&](T value) {
    if constexpr (std::is_integral_v<T>) {
      return value;
    } else {
      return std::get<int64_t>(convert(static_cast<double>(value), run.dtype));
    }
  };
  switch (run.dtype) {
    case DType::f32:
      return store_as<float>(run, count, values, to_float);
    case DType::f16:
      return store_as<uint16_t>(run, count, values, [&](T x) { return f16_bits(to_float(x)); });
    case DType::bf16:
      return store_as<uint16_t>(run, count, values, [&](T x) { return bf16_bits(to_float(x)); });
    case DType::f8:
      return store_as<uint8_t>(run, count, values, [&](T x) { return fp8_bits(to_float(x)); });
    case DType::i32:
      return store_as<int32_t>(run, count, values, to_integer);
    case DType::i64:
      return store_as<int64_t>(run, count, values, to_integer);
    case DType::i8:
      return store_as<int8_t>(run, count, values, to_integer);
    case DType::boolean:
      return store_as<uint8_t>(run, count, values, [](T value) { return value != 0; });
  }
}

template void load(const Run&, int64_t, float*);
template void load(const Run&, int64_t, double*);
template void load(const Run&, int64_t, int64_t*);
template void store(const Run&, int64_t, const float*);
template void store(const Run&, int64_t, const double*);
template void store(const Run&, int64_t, const int64_t*);

void copy(const Run& to, const Run& from, int64_t count) {
  if (to.dtype != from.dtype) {
    if (is_float(from.dtype)) return copy_through<float>(to, from, count);
    return copy_through<int64_t>(to, from, count);
  }
  switch (size_of(to.dtype)) {
    case 1:
      return copy_words<uint8_t>(to, from, count);
    case 2:
      return copy_words<uint16_t>(to, from, count);
    case 4:
      return copy_words<uint32_t>(to, from, count);
    default:
      return copy_words<uint64_t>(to, from, count);
  }
}

void copy(const Array& to, const Array& from) {
  for_each_run(std::array{to, from},
               [](std::span<const Run> runs, int64_t count) { copy(runs[0], runs[1], count); });
}

Array dense_copy(const Array& array, DType dtype) {
  Array result = new_array(dtype, array.shape);
  copy(result, array);
  return result;
}

}  // namespace tinyfuse::cpu
