// Integer arithmetic as a graph defines it: it wraps, division rounds down, and nothing traps.
#pragma once

#include "base/host.cuh"

template <class T>
DEVICE T wrap_add(T a, T b) {
  return static_cast<T>(static_cast<u64>(a) + static_cast<u64>(b));
}

template <class T>
DEVICE T wrap_sub(T a, T b) {
  return static_cast<T>(static_cast<u64>(a) - static_cast<u64>(b));
}

template <class T>
DEVICE T wrap_mul(T a, T b) {
  return static_cast<T>(static_cast<u64>(a) * static_cast<u64>(b));
}

template <class T>
DEVICE T wrap_neg(T a) {
  return wrap_sub(T{0}, a);
}

template <class T>
DEVICE T wrap_abs(T a) {
  return a < 0 ? wrap_neg(a) : a;
}

// A negative exponent gives the true power, truncated.
template <class T>
DEVICE T wrap_pow(T base, T exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  T power = 1;
  for (u64 bits = exponent; bits != 0; bits /= 2) {
    if (bits % 2 != 0) power = wrap_mul(power, base);
    base = wrap_mul(base, base);
  }
  return power;
}

template <class T>
DEVICE T floor_div(T a, T b) {
  if (b == 0) return 0;
  if (b == -1) return wrap_neg(a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// The remainder has the divisor's sign.
template <class T>
DEVICE T floor_mod(T a, T b) {
  return b == 0 ? 0 : wrap_sub(a, wrap_mul(floor_div(a, b), b));
}

DEVICE float floor_mod(float a, float b) {
  const float rest = fmodf(a, b);
  if (rest == 0) return copysignf(0.0f, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

// These truncate and saturate, and take NaN to 0.
DEVICE int to_i32(float x) { return x == x ? __float2int_rz(x) : 0; }
DEVICE i64 to_i64(float x) { return x == x ? __float2ll_rz(x) : 0; }

// A position that came from a tensor. One that is out of range raises the flag rather than
// trapping, which would end the CUDA context.
DEVICE i64 checked_position(i64 position, i64 extent, int* fault) {
  if (position >= 0 && position < extent) return position;
  tell_host(fault, 1);
  return 0;
}

// The same, where a negative position counts from the end.
DEVICE i64 checked_position_from_end(i64 position, i64 extent, int* fault) {
  return checked_position(position < 0 ? position + extent : position, extent, fault);
}
