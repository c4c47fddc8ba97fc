// Evaluates matmuls and attention. Floats go through BLAS in f32, in place wherever strides allow.
#include <cblas.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <limits>

#include "ir/eval/evaluate_ops.h"
#include "support/error.h"
#include "support/fork_barrier.h"

namespace tinyfuse::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr int64_t kQueryBlock = 128;  // queries whose weights are held at once

// The matrix at one position of the leading axes. An array without any is used for every position.
Array matrix_at(const Array& array, const Extents& position) {
  return {array.dtype,
          {array.shape.end() - 2, array.shape.end()},
          {array.strides.end() - 2, array.strides.end()},
          array.storage,
          array.offset + (array.rank() > 2 ? offset_at(position, array.strides) : 0)};
}

float* floats(const Array& array) { return reinterpret_cast<float*>(array.run(0, 1).first); }

// The distance between rows, if BLAS can read the matrix as row-major; otherwise 0.
int leading_dimension(const Array& matrix) {
  if (matrix.dtype != DType::f32 || (matrix.shape[1] > 1 && matrix.strides[1] != 1)) return 0;
  const int64_t distance = matrix.shape[0] > 1 ? matrix.strides[0] : matrix.shape[1];
  return distance >= matrix.shape[1] && distance <= INT_MAX ? static_cast<int>(distance) : 0;
}

Array for_blas(const Array& matrix) {
  if (leading_dimension(matrix) > 0 || leading_dimension(transposed(matrix)) > 0) return matrix;
  return dense_copy(matrix, DType::f32);
}

// Writes the dense f32 product of two matrices.
void multiply(const Array& left, const Array& right, float* product) {
  if (std::max({left.shape[0], left.shape[1], right.shape[1]}) > INT_MAX) {
    fail("the CPU multiplies matrices of at most {} rows and columns", INT_MAX);
  }
  const int m = static_cast<int>(left.shape[0]);
  const int k = static_cast<int>(left.shape[1]);
  const int n = static_cast<int>(right.shape[1]);
  if (k == 0) {
    std::fill_n(product, int64_t{m} * n, 0.0f);
    return;
  }
  const Array a = for_blas(left);
  const Array b = for_blas(right);
  const bool a_plain = leading_dimension(a) > 0;
  const bool b_plain = leading_dimension(b) > 0;
  const int lda = leading_dimension(a_plain ? a : transposed(a));
  const int ldb = leading_dimension(b_plain ? b : transposed(b));
  const ForkBarrier
      barrier;   // OpenBLAS stops its threads for a fork, and hangs if they are at work
  if (m == 1) {  // gemm would first repack the whole of b
    cblas_sgemv(CblasRowMajor, b_plain ? CblasTrans : CblasNoTrans, b_plain ? k : n,
                b_plain ? n : k, 1, floats(b), ldb, floats(a), a_plain ? 1 : lda, 0, product, 1);
  } else {
    cblas_sgemm(CblasRowMajor, a_plain ? CblasNoTrans : CblasTrans,
                b_plain ? CblasNoTrans : CblasTrans, m, n, k, 1, floats(a), lda, floats(b), ldb, 0,
                product, n);
  }
}

// The same for integers, which wrap. `product` is dense i64 and starts as zeros.
void multiply_integers(const Array& left, const Array& right, const Array& product) {
  const Tensor a = to_tensor(cast(left, DType::i64));
  const Tensor b = to_tensor(cast(right, DType::i64));
  auto* sums = reinterpret_cast<uint64_t*>(product.run(0, 1).first);
  const int64_t k = a.shape[1];
  const int64_t n = b.shape[1];
  for (int64_t row = 0; row < a.shape[0]; ++row) {
    for (int64_t inner = 0; inner < k; ++inner) {
      const uint64_t factor = a.as<uint64_t>()[row * k + inner];
      for (int64_t j = 0; j < n; ++j) sums[row * n + j] += factor * b.as<uint64_t>()[inner * n + j];
    }
  }
}

void softmax(std::span<float> row, const Node& attention) {
  float largest = -kInfinity;
  for (const float logit : row) largest = logit > largest || std::isnan(logit) ? logit : largest;
  if (attention.mask_fill && largest < attention.least_top()) largest = kNan;
  if (largest == -kInfinity && attention.zero_if_masked) {
    std::ranges::fill(row, 0.0f);
    return;
  }
  double total = 0;
  for (float& logit : row) {
    logit = std::exp(logit - largest);
    total += logit;
  }
  const double scale = 1 / total;
  for (float& weight : row) weight = static_cast<float>(weight * scale);
}

// The keys of the query in row i of a matrix.
struct Keys {
  int64_t low;
  int64_t high;
  int64_t count;

  int64_t begin(int64_t i) const { return std::clamp<int64_t>(i + low, 0, count); }
  int64_t end(int64_t i) const { return std::clamp<int64_t>(i + high + 1, begin(i), count); }
};

// Attention for the queries from `top` up to `bottom` of one head.
void attend(const Array& logits, const Array& values, const Keys& keys, int64_t top, int64_t bottom,
            const Node& attention, const Array& result) {
  const int64_t first = keys.begin(top);
  const int64_t last = keys.end(bottom - 1);
  const Array weights = new_array(DType::f32, {bottom - top, last - first});
  const auto weights_of = [&](int64_t i) {
    const Array row = slice(weights, 0, i - top, i - top + 1);
    return slice(row, 1, keys.begin(i) - first, keys.end(i) - first);
  };
  for (int64_t i = top; i < bottom; ++i) {
    const int64_t count = keys.end(i) - keys.begin(i);
    float* row = floats(weights_of(i));
    load(logits.run(offset_at({i, keys.begin(i)}, logits.strides), logits.strides[1]), count, row);
    softmax({row, static_cast<size_t>(count)}, attention);
  }
  multiply(weights, slice(values, 0, first, last), floats(slice(result, 0, top, bottom)));

  // Keys outside a row's band had weights of zero, which do not stop a NaN or an infinity.
  for (int64_t i = top; i < bottom; ++i) {
    const std::span<float> row(floats(slice(result, 0, i, i + 1)), result.shape[1]);
    if (keys.begin(i) == keys.end(i)) {
      std::ranges::fill(row, attention.zero_if_masked ? 0.0f : kNan);
    } else if (!std::ranges::all_of(row, [](float x) { return std::isfinite(x); })) {
      std::ranges::fill(row, 0.0f);
      multiply(weights_of(i), slice(values, 0, keys.begin(i), keys.end(i)), row.data());
    }
  }
}

int64_t integer_at(const Array& array, const Extents& position) {
  int64_t value = 0;
  load(array.run(offset_at(position, array.strides), 1), 1, &value);
  return value;
}

// The queries that attend to one tensor of keys or values: all of them, unless they are packed.
struct Queries {
  int64_t sequence;
  int64_t origin;  // where the sequence starts, which may be before a slice does
  int64_t begin;
  int64_t end;
  Array other;  // those keys or values
};

std::vector<Queries> queries_of(const Node& node, std::span<const Array> inputs) {
  const int64_t count = inputs[0].shape[inputs[0].rank() - 2];
  if (!is_packed(node)) return {{0, 0, 0, count, inputs[1]}};
  const auto start_of = [&](int64_t sequence) {
    return integer_at(inputs.back(), {sequence}) - std::get<int64_t>(node.value);
  };
  std::vector<Queries> all;
  const int64_t first = std::get<int64_t>(node.value);
  for (int64_t i = 0; i + 1 < inputs.back().shape[0]; ++i) {
    const int64_t begin = std::max<int64_t>(start_of(i), 0);
    const int64_t end = std::min(start_of(i + 1), count);
    if (begin >= end) continue;
    const Array& other = inputs[1];
    all.push_back(
        {i, start_of(i), begin, end,
         other.rank() > inputs[0].rank()
             ? drop_axis(slice(other, 0, i, i + 1), 0)
             : slice(other, other.rank() - 2, first + start_of(i), first + start_of(i + 1))});
  }
  return all;
}

}  // namespace

Array transposed(Array array) {
  std::swap(array.shape[array.rank() - 2], array.shape.back());
  std::swap(array.strides[array.rank() - 2], array.strides.back());
  return array;
}

Array matmul(const Array& a, const Array& b, DType dtype) {
  Extents shape = a.shape;
  shape.back() = b.shape.back();
  const Array result = new_array(is_float(dtype) ? DType::f32 : DType::i64, shape);
  if (result.empty() || a.empty()) return cast(result, dtype);
  const auto multiply_into = [](const Array& left, const Array& right, const Array& product) {
    if (is_float(product.dtype)) return multiply(left, right, floats(product));
    multiply_integers(left, right, product);
  };
  if (a.rank() > 2 && b.rank() == 2) {  // one tall product reads b once
    Tensor rows = to_tensor(a);
    rows.shape = {rows.count() / a.shape.back(), a.shape.back()};
    multiply_into(array_of(rows), b, result);
    return cast(result, dtype);
  }
  Extents position(a.rank() - 2, 0);
  do {
    multiply_into(matrix_at(a, position), matrix_at(b, position), matrix_at(result, position));
  } while (advance(position, shape, a.rank() - 2));
  return cast(result, dtype);
}

Array scores(const Node& node, const Bindings& sizes, std::span<const Array> inputs) {
  const DType dtype = node.type.dtype;
  if (!is_packed(node)) return matmul(inputs[0], transposed(inputs[1]), dtype);
  const int axis = inputs[0].rank() - 2;
  Array result = new_array(dtype, evaluate(node.shape(), sizes));
  for (const Queries& some : queries_of(node, inputs)) {
    copy(slice(slice(result, axis, some.begin, some.end), axis + 1, 0, some.other.shape[axis]),
         matmul(slice(inputs[0], axis, some.begin, some.end), transposed(some.other), dtype));
  }
  return result;
}

Array attention(const Node& node, const Bindings& sizes, std::span<const Array> inputs) {
  const Array& logits = inputs[0];
  const Array result = new_array(DType::f32, evaluate(node.shape(), sizes));
  if (logits.empty()) return cast(result, node.type.dtype);
  const int batch_axes = result.rank() - 2;
  const int64_t low = node.band.low ? evaluate(*node.band.low, sizes) : -kUnbounded;
  const int64_t high = node.band.high ? evaluate(*node.band.high, sizes) : kUnbounded;
  for (const Queries& some : queries_of(node, inputs)) {
    Extents head(batch_axes, 0);
    do {
      int64_t start = -some.origin;
      if (inputs.size() > 2)
        start += integer_at(inputs[2], is_packed(node) ? Extents{some.sequence} : head);
      const Keys keys{start + low, start + high, some.other.shape[batch_axes]};
      const Array values = for_blas(matrix_at(some.other, head));
      for (int64_t top = some.begin; top < some.end; top += kQueryBlock) {
        attend(matrix_at(logits, head), values, keys, top, std::min(some.end, top + kQueryBlock),
               node, matrix_at(result, head));
      }
    } while (advance(head, result.shape, batch_axes));
  }
  return cast(result, node.type.dtype);
}

}  // namespace tinyfuse::cpu
