// Conversions between number types, and the fast functions.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "twin.h"

namespace {

template <class Integer>
Integer truncate(float x) {
  using Limits = std::numeric_limits<Integer>;
  if (x <= static_cast<float>(Limits::min())) return Limits::min();
  if (x >= static_cast<float>(Limits::max())) return Limits::max();
  return static_cast<Integer>(x);
}

}  // namespace

float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
u32 __float_as_uint(float x) { return std::bit_cast<u32>(x); }
int __float_as_int(float x) { return std::bit_cast<int>(x); }

// The hardware takes NaN to 0 in 32 bits, but to the lowest value in 64.
int __float2int_rz(float x) { return std::isnan(x) ? 0 : truncate<int>(x); }
i64 __float2ll_rz(float x) {
  return std::isnan(x) ? std::numeric_limits<i64>::min() : truncate<i64>(x);
}

float widen(f16 x) {
  const u32 sign = (x.bits & 0x8000u) << 16;
  const u32 rest = x.bits & 0x7fffu;
  if (rest >= 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | rest << 13);
  if (rest >= 0x400) return std::bit_cast<float>(sign | (rest + (112 << 10)) << 13);
  return std::bit_cast<float>(sign | std::bit_cast<u32>(static_cast<float>(rest) * 0x1p-24f));
}

float widen(bf16 x) { return std::bit_cast<float>(u32{x.bits} << 16); }

f16 to_f16(float x) {
  if (std::isnan(x)) return {0x7fff};
  const u32 sign = std::bit_cast<u32>(x) >> 16 & 0x8000;
  const float size = std::min(std::abs(x), 65536.0f);
  const u32 bits = std::bit_cast<u32>(size) - (112 << 23);
  const u32 rest = size < 0x1p-14f ? static_cast<u32>(std::nearbyint(size * 0x1p24f))
                                   : (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  return {static_cast<unsigned short>(sign | rest)};
}

bf16 to_bf16(float x) {
  if (std::isnan(x)) return {0x7fff};
  const u32 bits = std::bit_cast<u32>(x);
  return {static_cast<unsigned short>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

u32 pack(float low, float high, f16) { return to_f16(low).bits | u32{to_f16(high).bits} << 16; }
u32 pack(float low, float high, bf16) { return to_bf16(low).bits | u32{to_bf16(high).bits} << 16; }

u32 pack(float low, float high, f8) {
  const auto bits_of = [](float x) -> u32 {
    if (std::isnan(x)) return 0x7f;
    const float size = std::min(std::abs(x), 448.0f);
    const int exponent = size < 0x1p-6f ? -6 : std::ilogb(size);
    const auto steps = static_cast<u32>(std::nearbyint(std::ldexp(size, 3 - exponent)));
    return (std::signbit(x) ? 0x80 : 0) | (8 * (exponent + 6) + steps);
  };
  return bits_of(low) | bits_of(high) << 8;
}

i64 widen(int x) { return x; }

float exp2_fast(float x) { return x < -126 ? 0 : std::exp2(x); }

float divide_fast(float a, float b) { return a / b; }

// Rounded to 12 bits, so that a use where f32 accuracy is owed shows here as on the GPU.
float tanh_fast(float x) {
  if (std::isnan(x)) return x;
  return std::bit_cast<float>((std::bit_cast<u32>(std::tanh(x)) + 0x800) & ~0xfffu);
}
