// Describes weights that are stored in 8 or 4 bits: as a checkpoint has them, and as kernels do.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace tinyfuse {

// What stands for one value. fp8 is E4M3, with no infinity.
enum class Code { int8, int4, fp8 };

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
  // If set, the name of an i32[depth]. The parts' place j is then the weight's place order[j].
  // Weights with the same order give the same name.
  std::string order;

  bool operator==(const StoredEncoding&) const = default;
};

using StoredEncodings = std::map<std::string, StoredEncoding>;  // by the weight node's name

}  // namespace tinyfuse
