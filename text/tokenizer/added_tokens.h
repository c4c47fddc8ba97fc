// Finds added tokens, which are matched whole before the text is cut into words.
#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/aligned_text.h"
#include "text/tokenizer/token_trie.h"

namespace tinyfuse {

struct AddedToken {
  int32_t id;
  bool special = false;      // Marks a text's structure, such as the end of a turn.
  bool normalized = false;   // Is matched after normalisation.
  bool single_word = false;  // Does not match beside a letter or digit.
  bool strip_left = false;   // Swallows the white space before it.
  bool strip_right = false;
};

class AddedTokens {
 public:
  using ByText = std::map<std::string, AddedToken, std::less<>>;

  AddedTokens() = default;
  // No text may be empty. With `splits_special`, special tokens stay text.
  AddedTokens(const ByText& tokens, bool splits_special);

  // Appends those in the text, and has `encode_between` append what lies between them. Of several
  // that start at one place, the longest wins. One that `escape` follows stays text.
  void encode(const AlignedText& aligned, std::string_view escape, AlignedTokens& tokens,
              const std::function<void(const AlignedText&)>& encode_between) const;

 private:
  std::vector<AddedToken> tokens_;
  TokenTrie places_;  // in tokens_
  bool splits_special_ = false;
  std::bitset<256> first_bytes_;
};

}  // namespace tinyfuse
