// Defines the element types, and single values of them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "tinyfuse/types.h"

namespace tinyfuse {

// No graph can name i8 or f8. A cast to either rounds to the nearest, and saturates.
std::string_view name_of(DType dtype);  // as a graph spells it
std::optional<DType> find_dtype(std::string_view name);
int size_of(DType dtype);  // in bytes; a bool takes one

constexpr bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }
// Such floats are only stored. Arithmetic on them is done in f32.
constexpr bool is_narrow(DType dtype) { return is_half(dtype) || dtype == DType::f8; }
constexpr bool is_float(DType dtype) { return dtype == DType::f32 || is_narrow(dtype); }
constexpr bool is_integer(DType dtype) { return dtype == DType::i32 || dtype == DType::i64; }

// The bits of the 16-bit types. Narrowing rounds to the nearest, ties to even.
uint16_t f16_bits(float value);
uint16_t bf16_bits(float value);
float from_f16_bits(uint16_t bits);
float from_bf16_bits(uint16_t bits);
// The same for f8, which is E4M3. It has no infinity: a larger magnitude becomes its largest.
inline constexpr double kLargestFp8 = 448;
uint8_t fp8_bits(float value);
float from_fp8_bits(uint8_t bits);

// A value of a float type is a double. An integer or a bool is an int64_t.
using Scalar = std::variant<double, int64_t>;

// What `cast` does. Float to integer truncates, saturates and takes NaN to 0; i64 to i32 wraps;
// anything but zero is true.
Scalar convert(const Scalar& value, DType to);
double as_double(const Scalar& value);
std::string to_string(const Scalar& value);

}  // namespace tinyfuse
