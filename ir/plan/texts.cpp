// Lays texts end to end, as the inputs of an encode program.
#include "ir/plan/texts.h"

#include <algorithm>
#include <numeric>

namespace tinyfuse {

TextCall pack_texts(std::span<const TextTokens> texts) {
  int64_t packed = 0;
  int64_t longest = 0;
  for (const TextTokens& text : texts) {
    packed += std::ssize(text.ids);
    longest = std::max(longest, std::ssize(text.ids));
  }
  TextCall call{
      {{step::kBatch, std::ssize(texts)}, {step::kPacked, packed}, {step::kContext, longest}}};
  const auto add_input = [&](const char* name, int64_t count) {
    return (call.inputs[name] = Tensor::zeros(DType::i32, {count})).as<int32_t>();
  };
  int32_t* offsets = add_input(step::kOffsets, std::ssize(texts) + 1);
  int32_t* ids = add_input(step::kIds, packed);
  int32_t* type_ids = add_input(texts::kTypeIds, packed);
  int32_t* positions = add_input(step::kPositions, packed);
  int32_t* rows = add_input(texts::kTokenRows, packed);
  for (int32_t row = 0; row < texts.size(); ++row) {
    const int32_t first = offsets[row];
    const int32_t end = offsets[row + 1] = first + static_cast<int32_t>(texts[row].ids.size());
    std::ranges::copy(texts[row].ids, ids + first);
    std::ranges::copy(texts[row].type_ids, type_ids + first);
    std::iota(positions + first, positions + end, 0);
    std::fill(rows + first, rows + end, row);
  }
  return call;
}

TextCall pack_texts(const std::vector<std::vector<int32_t>>& ids) {
  std::vector<TextTokens> texts(ids.size());
  std::ranges::transform(ids, texts.begin(), [](const auto& text) { return TextTokens{text}; });
  return pack_texts(texts);
}

}  // namespace tinyfuse
