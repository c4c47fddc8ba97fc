// Conversions between the element types.
#include "ir/dtype.h"

#include <cmath>

#include "tests/testing.h"

namespace tinyfuse {
namespace {

// Counts the values that do not convert back, and the midpoints that do not round to even.
int count_faults(float (*widen)(uint16_t), uint16_t (*narrow)(float), uint16_t infinity) {
  int faults = 0;
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const float value = widen(bits);
    faults += narrow(value) != bits || narrow(-value) != (bits | 0x8000) ? 1 : 0;
    if (bits + 1 == infinity) break;
    const float middle = value + (widen(bits + 1) - value) / 2;
    faults += narrow(middle) != bits + bits % 2 ? 1 : 0;
    faults += narrow(std::nextafter(middle, 0.0f)) != bits ? 1 : 0;
    faults += narrow(std::nextafter(middle, INFINITY)) != bits + 1 ? 1 : 0;
  }
  return faults;
}

TEST_CASE("every 16-bit value converts back, and ties round to even") {
  CHECK(count_faults(from_f16_bits, f16_bits, 0x7c00) == 0);
  CHECK(count_faults(from_bf16_bits, bf16_bits, 0x7f80) == 0);
  CHECK(from_f16_bits(0x3c00) == 1);
  CHECK(from_f16_bits(1) == 0x1p-24f);
  CHECK(from_bf16_bits(0x3f80) == 1);
}

TEST_CASE("16-bit types overflow to infinity and keep NaN") {
  CHECK(convert(65519.0, DType::f16) == Scalar{65504.0});
  CHECK(convert(-65520.0, DType::f16) == Scalar{-HUGE_VAL});
  CHECK(convert(3.4e38, DType::bf16) == Scalar{HUGE_VAL});
  CHECK(std::isnan(as_double(convert(std::nan(""), DType::f16))));
  CHECK(std::isnan(as_double(convert(std::nan(""), DType::bf16))));
}

TEST_CASE("casts to integers truncate, saturate and wrap") {
  const auto integer = [](const Scalar& value, DType to) {
    return std::get<int64_t>(convert(value, to));
  };
  CHECK(integer(-2.9, DType::i32) == -2);
  CHECK(integer(1e10, DType::i32) == INT32_MAX);
  CHECK(integer(-HUGE_VAL, DType::i64) == INT64_MIN);
  CHECK(integer(0x1p63, DType::i64) == INT64_MAX);
  CHECK(integer(std::nan(""), DType::i32) == 0);
  CHECK(integer(int64_t{0x1'ffff'ffff}, DType::i32) == -1);
  CHECK(integer(int64_t{INT64_MAX}, DType::i64) == INT64_MAX);
  CHECK(integer(std::nan(""), DType::boolean) == 1);
  CHECK(integer(-0.0, DType::boolean) == 0);
}

TEST_CASE("each type is found by its name") {
  for (const DType dtype :
       {DType::f32, DType::f16, DType::bf16, DType::i32, DType::i64, DType::boolean})
    CHECK(find_dtype(name_of(dtype)) == dtype);
  CHECK_FALSE(find_dtype("f64"));
}

}  // namespace
}  // namespace tinyfuse
