// States attention's backward pass, for the three templates that compute it.
//
// The forward pass keeps one number for each query: the logarithm of its softmax's sum. With that,
// a weight can be had from one score alone, so it is computed again and never stored:
//
//     weight   = exp(score(query . key) - log_sum)
//     of_score = weight * slope(query . key) * (incoming . value - delta)
//
// `incoming` is the gradient of a query's result, `delta` is its product with that result, and
// `slope` is the derivative of `score`. Then each gradient is a sum over one side of the pairs:
//
//     of a query:  of_score * key,     over its keys
//     of a key:    of_score * query,   over its queries
//     of a value:  weight * incoming,  over its queries
//
// So a block owns some *rows* of one side, and walks the *others*. One launch owns queries and
// another owns keys. That computes the scores twice, but no two blocks add to one sum, so there are
// no atomics and every run gives the same bits.
#pragma once

#include "attention/softmax.cuh"

// With kThroughScores it gives the gradient of its rows, and has `delta_of` and `slope`. With
// kForValues the result's next columns are the gradient of their values.
template <class Kernel>
concept BackwardKernel = HasEpilogue<Kernel> && requires(const Kernel kernel) {
  Kernel::kRowsAreKeys;
  Kernel::kThroughScores;
  Kernel::kForValues;
  kernel.score(0, 0, 0, 0.0f);
  kernel.log_sum_of(0, 0);
};

// One head's rows of an operand.
template <class T, class Index>
struct HeadRows {
  const T* first;
  Index stride;

  DEVICE const T* operator()(Index row) const { return first + row * stride; }
};

// What a side multiplies: queries and incoming gradients, or keys and values.
template <class Rows>
struct SideOperands {
  Rows factors;  // of the scores
  Rows carried;  // by the weights
};

// One head of the problem, in terms of rows and others.
template <class Kernel>
struct BackwardHead {
  using Index = typename Kernel::Index;
  static constexpr bool kByKey = Kernel::kRowsAreKeys;
  static constexpr int kFirstValueColumn = Kernel::kThroughScores ? Kernel::depth() : 0;

  const Kernel& kernel;
  Index matrix;

  DEVICE static Index rows(const Kernel& kernel) {
    return kByKey ? kernel.keys() : kernel.queries();
  }
  DEVICE Index rows() const { return rows(kernel); }
  DEVICE Index others() const { return kByKey ? kernel.queries() : kernel.keys(); }

  // Under a causal mask the first keys and the last queries have most pairs, so they go first.
  DEVICE static u32 tiles(const Kernel& kernel) {
    return ceil_div(rows(kernel), Kernel::kTileRows);
  }
  DEVICE static Index first_row_in(const Kernel& kernel, u32 turn) {
    return static_cast<Index>(kByKey ? turn : tiles(kernel) - 1 - turn) * Kernel::kTileRows;
  }

  // Those that the positional mask pairs a row with.
  DEVICE KeyRange others_of(Index row) const {
    if constexpr (kByKey) {
      return clipped<Index>(kernel.queries_begin(row), kernel.queries_end(row), others());
    } else {
      return keys_of(kernel, row, others());
    }
  }

  template <bool OfKeys, class T>
  DEVICE SideOperands<HeadRows<T, Index>> side(const T* queries, const T* keys, const T* incoming,
                                               const T* values) const {
    if (OfKeys) {
      return {{keys + kernel.key_start(matrix), kernel.key_stride()},
              {values + kernel.value_start(matrix), kernel.value_stride()}};
    }
    return {{queries + kernel.query_start(matrix), kernel.query_stride()},
            {incoming + kernel.incoming_start(matrix), kernel.incoming_stride()}};
  }

  // A query's log-sum-exp as `weight_of` takes it, and its delta.
  DEVICE Vector<float, 2> statistics_of(Index query) const {
    query = min(query, kernel.queries() - 1);
    Vector<float, 2> both{};
    both[0] = kernel.log_sum_of(matrix, query) * (Kernel::kScoreIsProduct ? kLog2E : 1.0f);
    if constexpr (Kernel::kThroughScores) both[1] = kernel.delta_of(matrix, query);
    return both;
  }

  // The first form is one instruction fewer, but would overflow on a score that a mask has filled.
  DEVICE float weight_of(Index row, Index other, float product, float log_sum) const {
    const float score = kernel.score(matrix, kByKey ? other : row, kByKey ? row : other, product);
    return exp2_fast(Kernel::kScoreIsProduct ? fmaf(score, Kernel::kScale * kLog2E, -log_sum)
                                             : (score * Kernel::kScale - log_sum) * kLog2E);
  }

  DEVICE float slope_of(Index row, Index other, float product) const {
    const Index query = kByKey ? other : row;
    const Index key = kByKey ? row : other;
    if constexpr (requires { kernel.slope(0, 0, 0, 0.0f); }) {
      return kernel.slope(matrix, query, key, product);
    } else if constexpr (Kernel::kThroughScores) {
      return kernel.slope(matrix, query, key);
    } else {
      return 0;
    }
  }
};
