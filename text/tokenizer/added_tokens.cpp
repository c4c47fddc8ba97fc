// Matches added tokens in a trie, as a model may add tens of thousands that start alike.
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

AddedTokens::AddedTokens(const ByText& tokens, bool splits_special)
    : splits_special_(splits_special) {
  std::vector<TokenTrie::Entry> entries;
  for (const auto& [text, token] : tokens) {
    first_bytes_.set(static_cast<uint8_t>(text[0]));
    entries.emplace_back(text, tokens_.size());
    tokens_.push_back(token);
  }
  places_ = TokenTrie(std::move(entries));
}

void AddedTokens::encode(const AlignedText& aligned, std::string_view escape, AlignedTokens& tokens,
                         const std::function<void(const AlignedText&)>& encode_between) const {
  const std::string_view text = aligned.text;
  size_t done = 0;
  for (size_t at = 0; at < text.size() && !tokens_.empty();) {
    size_t start = at++;
    if (!first_bytes_[static_cast<uint8_t>(text[start])]) continue;
    const auto [place, length] = places_.longest_prefix(text.substr(start));
    if (place == no_token) continue;
    at = start + length;
    const AddedToken& token = tokens_[place];
    if (token.special && splits_special_) continue;
    if (!escape.empty() && text.substr(at).starts_with(escape)) continue;
    if (token.single_word && touches_a_word(text.substr(0, start), text.substr(at))) continue;

    if (token.strip_left && start > done)
      start = done + without_trailing_space(text.substr(done, start - done)).size();
    if (start > done) encode_between(aligned.slice(done, start));
    // White space that an earlier token swallowed need not be read again.
    done = token.strip_right
               ? text.size() - without_leading_space(text.substr(std::max(done, at))).size()
               : at;
    tokens.add(token.id, aligned, start, done);
  }
  if (done < text.size()) encode_between(aligned.slice(done, text.size()));
}

}  // namespace tinyfuse
