// The scalar functions whose meaning in a graph differs from C++'s, or that C++ lacks.
#pragma once

#include "ptx.cuh"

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

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
DEVICE float silu(float x) { return x / (1.0f + expf(-x)); }
