// Names and sizes the encodings of weights.
#include "ir/encoding.h"

#include <algorithm>
#include <array>

#include "support/format.h"

namespace tinyfuse {
namespace {

constexpr std::array<std::string_view, 3> kCodeNames = {"int8", "int4", "fp8"};

}  // namespace

std::string_view name_of(Code code) { return kCodeNames[static_cast<int>(code)]; }

std::optional<Code> find_code(std::string_view name) {
  const auto* found = std::ranges::find(kCodeNames, name);
  if (found == kCodeNames.end()) return std::nullopt;
  return static_cast<Code>(found - kCodeNames.begin());
}

bool WeightEncoding::suits(int64_t depth) const {
  return depth > 0 && depth % per_packet() == 0 && group >= 0 && group <= depth &&
         group % per_packet() == 0;
}

int64_t WeightEncoding::column_bytes(int64_t depth, DType dtype) const {
  constexpr int64_t kSector = 32;  // memory delivers whole ones
  const int64_t codes = depth / per_packet() * 16;
  if (group == 0) return codes;
  return (codes + groups_in(depth) * 2 * size_of(dtype) + kSector - 1) / kSector * kSector;
}

TensorType WeightEncoding::stored_type(const TensorType& weight) const {
  return {DType::i8, {weight.shape[0], column_bytes(range_of(weight.shape[1]).max, weight.dtype)}};
}

std::string to_string(const WeightEncoding& encoding) {
  return fmt::format("{}{}", name_of(encoding.code),
                     encoding.group == 0 ? "" : fmt::format(" in groups of {}", encoding.group));
}

}  // namespace tinyfuse
