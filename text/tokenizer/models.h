// Declares the two models that encode a word by the tokens found in it. BPE, in bpe.h, is the
// third.
#pragma once

#include <algorithm>
#include <array>

#include "text/tokenizer/aligned_text.h"
#include "text/tokenizer/token_trie.h"

namespace tinyfuse {

// The token that stands for each single byte, or no_token.
class ByteTokens {
 public:
  ByteTokens() { ids_.fill(no_token); }

  // Those spelled <0x00> to <0xFF>, for the characters that a vocabulary lacks.
  static ByteTokens for_fallback(const TokenTrie& vocabulary);

  int32_t& operator[](char byte) { return ids_[static_cast<uint8_t>(byte)]; }
  int32_t operator[](char byte) const { return ids_[static_cast<uint8_t>(byte)]; }
  bool covers(std::string_view bytes) const {
    return std::ranges::none_of(bytes, [&](char byte) { return (*this)[byte] == no_token; });
  }

 private:
  std::array<int32_t, 256> ids_;
};

// Takes the longest token that starts the word, then the longest that continues it, and so on.
struct WordPiece {
  TokenTrie vocabulary;
  TokenTrie::Node continuation = TokenTrie::kNowhere;  // That of the prefix, usually "##".
  int32_t unknown = no_token;    // Stands for a whole word that cannot be spelled,
  size_t most_characters = 100;  // or that is longer than this.

  void encode(const AlignedText& word, AlignedTokens& tokens) const;
};

// Takes the tokens whose scores have the highest sum.
struct Unigram {
  TokenTrie vocabulary;
  std::vector<double> scores;  // By id.
  int32_t unknown = no_token;  // Stands for a run of characters that have no token,
  double unknown_score = 0;    // with this score for each,
  ByteTokens bytes;            // unless these can spell it.

  void encode(const AlignedText& word, AlignedTokens& tokens) const;
};

}  // namespace tinyfuse
