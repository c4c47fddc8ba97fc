// Short graphs on large and lopsided tensors, for the schedules that fill a card.
//
// A bound on the relative error cannot see one term that a sum of millions has lost. So the long
// sums here are of small whole numbers, which f32 adds up exactly in any order.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/fuzz/draft.h"

namespace tinyfuse::fuzz {
namespace {

using enum DType;

// As likely to lie in one octave as in another. Half are multiples of 8, where there is room.
int64_t size_between(Random& random, int64_t low, int64_t high) {
  std::vector<int64_t> octaves;
  for (int64_t start = low; start < high; start *= 2) octaves.push_back(start);
  if (octaves.empty()) return low;
  const int64_t start = octaves[random.next() % octaves.size()];
  const auto span = static_cast<uint64_t>(std::min(start, high - start));
  const int64_t size = start + static_cast<int64_t>(random.next() % span);
  return size >= 16 && random.chance(0.5) ? size / 8 * 8 : size;
}

int64_t side_size(Random& random, int64_t high) {
  const bool is_tiny = random.chance(0.6);
  return size_between(random, 1, is_tiny ? std::min<int64_t>(high, 17) : high);
}

Size large_size(Draft& draft, int64_t size) {
  return draft.random.chance(0.25) ? draft.symbol(size) : size;
}

// One axis takes what the others leave of the elements.
Shape lopsided_shape(Draft& draft, int64_t elements, int& long_axis) {
  Random& random = draft.random;
  Shape shape(random.choose({1, 2, 2, 2, 3, 3, 4}));
  long_axis = random.between(0, static_cast<int>(shape.size()) - 1);
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (axis == long_axis) continue;
    const int64_t size = side_size(random, std::llround(std::sqrt(elements)));
    shape[axis] = size;
    elements /= size;
  }
  shape[long_axis] = large_size(draft, elements);
  return shape;
}

// An input that is stored with its axes in another order, half of the time.
Value permuted_input(Draft& draft, DType dtype, const Shape& shape, Contents contents) {
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (shape.size() < 2 || draft.random.chance(0.5)) return draft.input(dtype, shape, contents);
  for (int i = 1; i < std::ssize(order); ++i)
    std::swap(order[i], order[draft.random.between(0, i)]);
  Shape stored(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) stored[order[axis]] = shape[axis];
  return draft.transpose(draft.input(dtype, stored, contents), order);
}

void add_exact_sums(Draft& draft, DType dtype, const Shape& shape, int long_axis) {
  Random& random = draft.random;
  draft.cover("large: exact sum");
  draft.sealed = true;
  Value x = permuted_input(draft, dtype, shape, Contents::whole);
  if (random.chance(0.4)) {
    const Value other = permuted_input(draft, dtype, shape, Contents::whole);
    x = draft.apply(random.choose({"add", "mul"}), {x, other});
  }
  if (is_half(dtype) && random.chance(0.6)) x = draft.cast(x, f32);
  int axis = random.chance(0.7) ? long_axis : random.between(0, x.rank() - 1);
  x = draft.reduce("reduce_sum", x, axis, true);
  while (!is_half(x.dtype()) && x.data.count() > 1 && random.chance(0.4)) {
    axis = (axis + 1) % x.rank();
    x = draft.reduce("reduce_sum", x, axis, true);
  }
  draft.sealed = false;
  draft.state.outputs.push_back(x);
}

// The general estimate takes a long sum to be added up in order, and so would refuse these.
void add_long_rows(Draft& draft, DType dtype, const Shape& shape, int long_axis) {
  Random& random = draft.random;
  draft.cover("large: softmax or norm");
  draft.sealed = true;
  Value x = permuted_input(draft, dtype, shape, Contents::normal);
  const int axis = random.chance(0.6) ? long_axis : random.between(0, x.rank() - 1);
  if (x.data.shape[axis] < 4) throw Unsafe();  // such a variance may cancel
  x = draft.cast(x, f32);                      // a long softmax is too small for f16
  if (random.chance(0.5)) {
    x = draft.softmax(random.choose({"softmax", "log_softmax"}), x, axis);
  } else {
    if (random.chance(0.6)) x = draft.apply("sub", {x, draft.reduce("reduce_mean", x, axis, true)});
    const Value variance = draft.reduce("reduce_mean", draft.apply("mul", {x, x}), axis, true);
    x = draft.apply("mul", {x, draft.apply("rsqrt", {draft.apply("add", variance, 0.1)})});
  }
  draft.sealed = false;
  assume_roundings(x, 4, f32);
  draft.state.outputs.push_back(x);
}

// Any one of the batch, the rows, K and the columns is the long axis.
void add_large_matmul(Draft& draft, DType dtype, int64_t elements) {
  Random& random = draft.random;
  enum { kBatch, kRows, kDepth, kColumns };
  const int longest = random.choose({kBatch, kRows, kDepth, kDepth, kDepth, kColumns});
  const int64_t widest =
      std::llround(longest == kBatch ? std::cbrt(elements) : std::sqrt(elements));
  std::vector<int64_t> n(4, 1);
  for (const int axis : {kRows, kDepth, kColumns}) n[axis] = side_size(random, widest);
  if (random.chance(0.2)) n[kBatch] = random.between(2, 3);
  n[longest] = 1;
  const int64_t others =
      n[kBatch] * std::max({n[kRows] * n[kDepth], n[kDepth] * n[kColumns],
                            n[kRows] * n[kColumns] * (longest == kDepth ? 0 : 1)});
  n[longest] = size_between(random, std::max<int64_t>(elements / others / 2, 1), elements / others);
  if (longest == kDepth) draft.cover("large: long K");
  if (n[kDepth] % 2 == 1 && n[kDepth] > 64) draft.cover("large: odd K");
  const Size depth = large_size(draft, n[kDepth]);
  const Size rows = large_size(draft, n[kRows]);
  const bool is_exact = n[kDepth] > 2048 || random.chance(0.3);
  draft.sealed = is_exact;
  const auto operand = [&](const Size& outer, bool is_left, double weight_probability) {
    const bool is_transposed = random.chance(0.4);
    Shape shape = is_left != is_transposed ? Shape{outer, depth} : Shape{depth, outer};
    if (n[kBatch] > 1 && (is_left || random.chance(0.8))) shape.insert(shape.begin(), n[kBatch]);
    const Value x = draft.parameter(weight_probability, dtype, shape,
                                    is_exact ? Contents::whole : Contents::normal);
    return is_transposed ? draft.swap_last_axes(x) : x;
  };
  const Value left = operand(rows, true, 0);
  Value y = draft.matmul(left, operand(n[kColumns], false, 0.3));
  draft.sealed = false;
  if (is_exact) return draft.state.outputs.push_back(y);
  maybe(draft, 0.4, y, add_pointwise);
}

}  // namespace

void add_large(Draft& draft) {
  Random& random = draft.random;
  const int64_t elements = size_between(random, draft.most_elements / 64, draft.most_elements / 2);
  const DType dtype = random.choose({f32, f32, f16, bf16});
  const int kind = random.between(0, 99);
  if (kind < 30) return add_large_matmul(draft, dtype, elements);
  if (kind < 40) {
    draft.cover("large: attention");
    add_attention(draft, elements);
    return;
  }
  int long_axis = 0;
  const Shape shape = lopsided_shape(draft, elements, long_axis);
  if (kind < 60) return add_exact_sums(draft, random.choose({dtype, dtype, i32}), shape, long_axis);
  if (kind < 72) return add_long_rows(draft, dtype, shape, long_axis);
  draft.cover("large: any ops");
  const Contents contents = random.choose({Contents::normal, Contents::whole, Contents::wild});
  Value x = permuted_input(draft, random.choose({dtype, dtype, dtype, i32, i64}), shape, contents);
  for (int steps = random.between(1, 3); steps > 0; --steps)
    maybe(draft, 1, x, random.chance(0.3) ? add_reduction : add_any);
  if (draft.state.node_lines.empty()) throw Unsafe();
}

}  // namespace tinyfuse::fuzz
