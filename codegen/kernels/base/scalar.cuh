// The scalar functions whose meaning in a graph differs from C++'s, or that C++ lacks.
#pragma once

#include "base/ptx.cuh"

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

DEVICE float not_a_number() { return __uint_as_float(0x7fc00000); }

// Unlike fminf and fmaxf, these keep NaN.
template <class T>
DEVICE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
DEVICE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
DEVICE T relu(T x) {
  return x < 0 ? 0 : x;
}

template <class T>
DEVICE T choose(bool condition, T a, T b) {
  return condition ? a : b;
}

DEVICE float maximum(float a, float b) { return max_keeping_nan(a, b); }

// A tensor's 32-bit integers are chosen between in 64 bits. From sm_90 on, ptxas 13.0 joins two
// 32-bit minima or maxima into one instruction, and can lose the sign of a negated operand.
DEVICE int choose(bool condition, int a, int b) {
  return static_cast<int>(choose(condition, widen(a), widen(b)));
}

DEVICE int minimum(int a, int b) { return static_cast<int>(minimum(widen(a), widen(b))); }

DEVICE int maximum(int a, int b) { return static_cast<int>(maximum(widen(a), widen(b))); }

DEVICE int relu(int x) { return maximum(x, 0); }

// The largest power of two up to |x|, and at least the smallest normal number. Of NaN, infinity.
DEVICE float binade(float x) {
  return __uint_as_float(max(__float_as_uint(x) & 0x7f800000u, 0x00800000u));
}

DEVICE float exp_fast(float x) { return exp2_fast(x * 1.442695041f); }

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

DEVICE float silu(float x) { return x / (1.0f + expf(-x)); }

// These two are for results that are stored in 16 bits.
DEVICE float silu_fast(float x) { return __fdividef(x, 1.0f + exp_fast(-x)); }

// The polynomial is a minimax fit, good to 4e-5.
DEVICE float erf_fast(float x) {
  const float square = fminf(x * x, 25.0f);
  return tanh_fast(x * (1.12814338f + square * (0.10408119f - square * 0.00178647f)));
}
