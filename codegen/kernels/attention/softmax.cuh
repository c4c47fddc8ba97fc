// Gives the attention templates the range of keys that a query sees, and online softmax.
//
// Softmax needs a row's largest score before it can weigh any key. Online softmax weighs keys
// against the largest so far, and shrinks what it has summed whenever a larger one turns up. So
// scores are used a tile at a time, and no tokens-by-tokens buffer exists.
#pragma once

#include "attention/layout.cuh"
#include "base/epilogue.cuh"

// A key has `depth` values and a value has `columns`. A head's queries start at `first_position`,
// each sees a range of keys, and `score(head, query, key, product)` is what softmax is given.
template <class Kernel>
concept AttentionKernel = HasEpilogue<Kernel> && requires(const Kernel kernel) {
  kernel.keys();
  kernel.depth();
  kernel.columns();
  kernel.first_position(0);
  kernel.keys_begin(0);
  kernel.keys_end(0);
  kernel.score(0, 0, 0, 0.0f);
};

// Keys and values are `Stored` as the queries are, or else in FP8. That is widened to f16 as it is
// read, which is then the queries' type.
template <class Kernel>
constexpr bool kWidens = sizeof(typename Kernel::Stored) == 1;

template <bool Condition, class A, class B>
struct Either {
  using Type = A;
};
template <class A, class B>
struct Either<false, A, B> {
  using Type = B;
};

struct KeyRange {
  int begin;
  int end;

  DEVICE bool holds(int key) const { return key >= begin && key < end; }
};

template <class Index>
DEVICE KeyRange clipped(Index begin, Index end, Index count) {
  return {static_cast<int>(min(max(begin, Index{0}), count)),
          static_cast<int>(min(max(end, Index{0}), count))};
}

// Of `count` keys, those that the positional mask leaves to a query.
template <class Kernel, class Index>
DEVICE KeyRange keys_of(const Kernel& kernel, Index position, Index count) {
  return clipped<Index>(kernel.keys_begin(position), kernel.keys_end(position), count);
}

// Skips NaN, which still reaches the result through its weight.
struct Larger {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

constexpr float kLog2E = 1.442695041f;

// Scores come without their last constant factor, kScale, which joins the exponential's own.
template <class Kernel>
struct OnlineSoftmax {
  static constexpr float kExponent = Kernel::kScale * kLog2E;
  float top = -infinity();
  float total = 0;

  // While every score is -inf, subtracting the top would give NaN.
  DEVICE float origin() const { return top == -infinity() ? 0.0f : top; }
  DEVICE float weight_of(float score) const { return exp2_fast((score - origin()) * kExponent); }

  // Returns the factor that sums weighed against the old top must shrink by.
  DEVICE float raise_top(float score) {
    const float old_top = top;
    top = fmaxf(top, score);
    const float shrink = weight_of(old_top);
    total *= shrink;
    return shrink;
  }

  // A row of -inf gives 0 * inf, the NaN of the unfused graph, unless that graph guards it.
  DEVICE float normaliser(const Kernel& kernel) const {
    // Skipped keys have a finite fill, and would count in a row whose best score is near it.
    if constexpr (requires { Kernel::kLeastTop; }) {
      if (top * Kernel::kScale < Kernel::kLeastTop) return not_a_number();
    }
    return total == 0 && (Kernel::kZeroIfMasked || kernel.keys() == 0) ? 0.0f
                                                                       : __fdividef(1.0f, total);
  }

  // For a backward pass, one of the threads that have the whole row's total stores its logarithm.
  template <class Index>
  DEVICE void keep_log_sum(const Kernel& kernel, Index matrix, Index query, bool stores) const {
    if constexpr (requires { kernel.keep_log_sum(0, 0, 0.0f); }) {
      const bool is_nan = total == 0 && normaliser(kernel) != 0;
      if (stores)
        kernel.keep_log_sum(matrix, query,
                            is_nan ? not_a_number() : top * Kernel::kScale + logf(total));
    }
  }
};
