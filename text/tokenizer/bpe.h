// Encodes a word by byte pairs: it starts as a token for each byte or character, and neighbours
// merge, best rank first.
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer/models.h"

namespace tinyfuse {

// A byte-level vocabulary spells each byte as one printable character: a space, for example, as
// "Ġ".
std::string spell_bytes(std::string_view bytes);

// The inverse. Gives nothing if a character is not of that alphabet.
std::optional<std::string> bytes_spelled(std::string_view spelling);

constexpr std::string_view kSpaceMarker = "\u2581";  // How SentencePiece spells a space.

struct Bpe {
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  explicit Bpe(TokenTrie tokens = TokenTrie(), bool byte_level = false);

  TokenTrie vocabulary;
  bool is_byte_level;
  std::unordered_map<uint64_t, Merge> merges;  // By the two ids side by side.
  std::bitset<256> joins_marker;  // The last bytes of tokens that merge with a kSpaceMarker after.
  ByteTokens bytes;               // For every character if byte-level, or else as a fallback.
  int32_t unknown = no_token;     // Stands for what has no token; without it that is left out.
  bool fuse_unknown = false;      // One `unknown` stands for a whole run.
  bool ignore_merges = false;     // A word that is in the vocabulary is taken whole.

  void add_merge(const std::string& left, const std::string& right, int32_t rank);

  // The length of a start of `word` that no merge joins to the rest. Tokenizers in SentencePiece's
  // style leave a whole text as one word, and this finds the real ones.
  size_t first_part(std::string_view word) const;

  void encode(const AlignedText& word, AlignedTokens& tokens) const;
};

// The words of the latest text with their tokens, so that a text which starts alike merges only its
// new words. It is for one Bpe and one thread.
class RecentWords {
 public:
  void start_text() { next_ = 0; }
  void encode(const Bpe& bpe, std::string_view word, std::vector<int32_t>& tokens);

 private:
  struct Word {
    std::string text;
    size_t end;  // of its tokens
  };
  std::vector<Word> words_;
  AlignedTokens tokens_;
  size_t next_ = 0;
};

}  // namespace tinyfuse
