// Defines the call through which an encoder, or a decoder with a head, answers for whole texts.
//
// Its programs have Role::encode. The texts lie end to end with no padding, as a packed step's rows
// do, and they share its symbols: step::kBatch texts have kPacked tokens, and none over kContext.
#pragma once

#include <span>
#include <vector>

#include "ir/plan/step.h"

namespace tinyfuse {
namespace texts {

inline constexpr int64_t kMostTexts = 1024;  // in a call

// The i32 inputs are step::kIds, kOffsets and kPositions, and these, with a number for each token.
inline constexpr const char* kTypeIds = "$type_ids";
inline constexpr const char* kTokenRows = "$token_rows";  // which text it is of

inline constexpr const char* kResult = "$result";  // output f32: a vector for each text or token

}  // namespace texts

struct TextTokens {
  std::span<const int32_t> ids;
  std::span<const int32_t> type_ids;  // empty if all are 0
};

// The call for one or more texts, none of them empty.
struct TextCall {
  Bindings sizes;
  Tensors inputs;
};
TextCall pack_texts(std::span<const TextTokens> texts);
TextCall pack_texts(const std::vector<std::vector<int32_t>>& ids);

}  // namespace tinyfuse
