// Describes weights that are stored in 8 or 4 bits: as a checkpoint has them, and as kernels do.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "ir/shape.h"

namespace tinyfuse {

// What stands for one value. fp8 is E4M3, with no infinity.
enum class Code { int8, int4, fp8 };

std::string_view name_of(Code code);
std::optional<Code> find_code(std::string_view name);

// How kernels find a matmul's weight of [columns, depth]. Each column has its codes side by side,
// and then a scale and a zero point for each group, in the weight's type. A value is
// (code - zero) * scale, rounded to that type. A word of int4 has its even codes in its low half
// and its odd ones in its high half, each with 8 added.
struct WeightEncoding {
  Code code = Code::int8;
  int64_t group = 0;  // of neighbours along the depth. With 0, the codes are the values.

  int bits() const { return code == Code::int4 ? 4 : 8; }
  int per_packet() const { return 128 / bits(); }
  // Whether columns are whole packets of 16 bytes, and each packet lies in one group.
  bool suits(int64_t depth) const;
  int64_t groups_in(int64_t depth) const { return group == 0 ? 0 : (depth + group - 1) / group; }
  int64_t column_bytes(int64_t depth, DType dtype) const;
  TensorType stored_type(const TensorType& weight) const;  // i8[columns, column_bytes]

  auto operator<=>(const WeightEncoding&) const = default;
};

std::string to_string(const WeightEncoding& encoding);  // "int4 in groups of 128"

// A matmul's weight that was quantized before we got it. Its own name gives its values, which are
// (code - zero) * scale. With these suffixes, it gives their parts, with a row for each column of
// the matmul's result.
struct StoredEncoding {
  static constexpr const char* kCodes = "#codes";    // i8[columns, depth]: signed, or fp8's bits
  static constexpr const char* kScales = "#scales";  // f32[columns, ceil(depth / group)]
  static constexpr const char* kZeros = "#zeros";    // likewise, if it has them

  Code code = Code::int8;
  int64_t group = 0;  // how many neighbours along the depth share a scale and a zero point
  bool has_zeros = false;
  int depth_axis = 1;  // of the weight itself
  // If set, the name of an i32[depth]. The parts' place j is then the weight's place order[j].
  // Weights with the same order give the same name.
  std::string order;

  bool operator==(const StoredEncoding&) const = default;
};

using StoredEncodings = std::map<std::string, StoredEncoding>;  // by the weight node's name

}  // namespace tinyfuse
