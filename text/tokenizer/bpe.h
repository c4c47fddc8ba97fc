// Encodes a word by byte pairs: it starts as a token a byte, and neighbours merge, best rank first.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tinyfuse {

// A vocabulary spells each byte as one printable character: a space, for example, as "Ġ".
std::string spell_bytes(std::string_view bytes);

// The inverse. Gives nothing if a character is not of that alphabet.
std::optional<std::string> bytes_spelled(std::string_view spelling);

constexpr int32_t no_token = -1;

struct Bpe {
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  std::unordered_map<std::string, int32_t> ids;  // By spelling.
  std::unordered_map<uint64_t, Merge> merges;    // By the two ids side by side.
  std::array<int32_t, 256> byte_ids{};           // no_token where the vocabulary lacks the byte.
  int32_t unknown = no_token;  // Stands for such a byte; without it the byte is left out.
  bool fuse_unknown = false;   // One `unknown` stands for a whole run.
  bool ignore_merges = false;  // A word that is in the vocabulary is taken whole.

  int32_t id_of(const std::string& spelling) const;
  void add_merge(const std::string& left, const std::string& right, int32_t rank);

  // Appends the word's tokens.
  void encode(std::string_view word, std::vector<int32_t>& tokens) const;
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
  std::vector<int32_t> tokens_;
  size_t next_ = 0;
};

}  // namespace tinyfuse
