// Names, sizes and converts the element types.
#include "ir/dtype.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "support/format.h"

namespace tinyfuse {
namespace {

constexpr std::array<std::string_view, 8> kNames = {"f32", "f16",  "bf16", "i32",
                                                    "i64", "bool", "i8",   "f8"};
constexpr std::array<int, 8> kSizes = {4, 2, 2, 4, 8, 1, 1, 1};

template <class Integer>
int64_t saturate(double value) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(value)) return 0;
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  if (value <= static_cast<double>(Limits::min())) return Limits::min();
  return static_cast<int64_t>(value);
}

}  // namespace

std::string_view name_of(DType dtype) { return kNames[static_cast<int>(dtype)]; }
int size_of(DType dtype) { return kSizes[static_cast<int>(dtype)]; }

std::optional<DType> find_dtype(std::string_view name) {
  for (int i = 0; i < static_cast<int>(DType::i8); ++i) {
    if (kNames[i] == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

uint16_t f16_bits(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= 0x477ff000) return sign | 0x7c00;  // 65520 and more round to infinity
  if (magnitude < 0x38800000) {
    // Subnormal. Floats next to 0.5 are 2^-24 apart, as these are, so the addition rounds for us.
    return sign | (std::bit_cast<uint32_t>(std::fabs(value) + 0.5f) - 0x3f000000);
  }
  const uint32_t rebiased = magnitude - ((127U - 15U) << 23);
  return sign | (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13;
}

uint16_t bf16_bits(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return bits >> 16 | 0x40;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float from_f16_bits(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = bits & 0x7fffU;
  if (magnitude >= 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | magnitude << 13);
  if (magnitude >= 0x400) return std::bit_cast<float>(sign | (magnitude + (112U << 10)) << 13);
  const float subnormal = static_cast<float>(magnitude) * 0x1p-24f;
  return sign != 0 ? -subnormal : subnormal;
}

float from_bf16_bits(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint8_t fp8_bits(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 24 & 0x80;
  if (std::isnan(value)) return sign | 0x7f;
  const float size = std::fmin(std::fabs(value), float{kLargestFp8});
  // Subnormal. Floats next to 2^14 are 2^-9 apart, as these are.
  if (size < 0x1p-6f) return sign | (std::bit_cast<uint32_t>(size + 0x1p14f) & 0xf);
  const uint32_t rebiased = std::bit_cast<uint32_t>(size) - ((127U - 7U) << 23);
  return sign | (rebiased + 0x7ffff + (rebiased >> 20 & 1)) >> 20;
}

// These bits are the top of an f16's, but for one more in its exponent.
float from_fp8_bits(uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  return from_f16_bits((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

Scalar convert(const Scalar& value, DType to) {
  const auto* integer = std::get_if<int64_t>(&value);
  const double real = as_double(value);
  const float single = integer != nullptr ? static_cast<float>(*integer) : static_cast<float>(real);
  switch (to) {
    case DType::f32:
      return double{single};
    case DType::f16:
      return double{from_f16_bits(f16_bits(single))};
    case DType::bf16:
      return double{from_bf16_bits(bf16_bits(single))};
    case DType::f8:
      return double{from_fp8_bits(fp8_bits(single))};
    case DType::i32:
      return integer != nullptr ? int64_t{static_cast<int32_t>(*integer)} : saturate<int32_t>(real);
    case DType::i64:
      return integer != nullptr ? *integer : saturate<int64_t>(real);
    case DType::i8:
      return saturate<int8_t>(std::nearbyint(real));
    case DType::boolean:
      break;
  }
  return int64_t{real != 0};
}

double as_double(const Scalar& value) {
  return std::visit([](auto number) { return static_cast<double>(number); }, value);
}

std::string to_string(const Scalar& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return std::to_string(*integer);
  return fmt::format("{}", static_cast<float>(std::get<double>(value)));
}

}  // namespace tinyfuse
