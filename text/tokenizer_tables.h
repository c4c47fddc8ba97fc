// What a tokenizer's files say. Text passes through the fields in the order in which they stand.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/files.h"
#include "text/bpe.h"
#include "text/pattern.h"

namespace tinyfuse {

// A token that is matched whole, before the text is cut into words.
struct AddedToken {
  std::string text;
  int32_t id = no_token;
  bool single_word = false;  // Does not match beside a letter or digit.
  bool strip_left = false;   // Swallows the white space before it.
  bool strip_right = false;
};

// By first byte, and longest first.
using AddedTokens = std::array<std::vector<AddedToken>, 256>;

// Cuts each piece of the text into smaller ones.
struct SplitStep {
  Pattern pattern;
  bool keep_matches = true;
  bool keep_rest = true;
};

struct TokenizerTables {
  AddedTokens raw_tokens;
  bool nfc = false;
  AddedTokens normalized_tokens;
  std::vector<SplitStep> splits;
  bool add_prefix_space = false;  // To each piece that starts with none.
  std::optional<Pattern> words;   // The last cut, which comes after that space.
  Bpe bpe;
  std::vector<int32_t> first_tokens;  // The special tokens around a whole text.
  std::vector<int32_t> last_tokens;

  std::vector<std::string> bytes;  // For decoding, by id.
};

TokenizerTables read_tokenizer_json(const Path& file);

// The older form: vocab.json and merges.txt, with options and added tokens in files beside them.
TokenizerTables read_vocab_and_merges(const Path& folder);

}  // namespace tinyfuse
