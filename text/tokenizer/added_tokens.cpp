// Matches added tokens by a sorted search, as a model may add tens of thousands that start alike.
#include "text/tokenizer/added_tokens.h"

#include <algorithm>

#include "text/unicode.h"

namespace tinyfuse {
namespace {

bool touches_a_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_character(last_character(before).code)) ||
         (!after.empty() && is_word_character(first_character(after).code));
}

}  // namespace

void AddedTokens::add(std::string text, const AddedToken& token) {
  first_bytes_.set(static_cast<uint8_t>(text[0]));
  by_text_.emplace(std::move(text), token);
}

// Every token that starts the text also starts the last one that sorts no later than the text.
const AddedTokens::ByText::value_type* AddedTokens::longest_at_start(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return nullptr;
  for (auto after = by_text_.upper_bound(text); after != by_text_.begin();) {
    const auto& nearest = *std::prev(after);
    if (text.starts_with(nearest.first)) return &nearest;
    text = {text.begin(), std::ranges::mismatch(text, nearest.first).in1};
    after = by_text_.upper_bound(text);
  }
  return nullptr;
}

void AddedTokens::encode(std::string_view text, std::string_view escape,
                         std::vector<int32_t>& tokens,
                         const std::function<void(std::string_view)>& encode_between) const {
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const auto* match = longest_at_start(text.substr(at));
    const size_t start = at;
    at += match != nullptr ? match->first.size() : 1;
    if (match == nullptr) continue;
    const AddedToken& token = match->second;
    if (token.special && splits_special) continue;
    if (!escape.empty() && text.substr(at).starts_with(escape)) continue;
    if (token.single_word && touches_a_word(text.substr(0, start), text.substr(at))) continue;

    std::string_view before = text.substr(done, start - std::min(done, start));
    while (token.strip_left && !before.empty() && is_white_space(last_character(before).code)) {
      before.remove_suffix(last_character(before).length);
    }
    if (!before.empty()) encode_between(before);
    tokens.push_back(token.id);
    // White space that an earlier token swallowed need not be read again.
    done = token.strip_right ? std::max(done, at) : at;
    while (token.strip_right && done < text.size()) {
      const Character next = first_character(text.substr(done));
      if (!is_white_space(next.code)) break;
      done += next.length;
    }
  }
  if (done < text.size()) encode_between(text.substr(done));
}

}  // namespace tinyfuse
