// Holds what a tokenizer's files say. Text passes through the fields in their order here.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/pattern.h"

namespace tinyfuse {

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

  AddedTokens::ByText added;  // As the files spell them. The two indexes above are made of these.
  std::map<std::string, std::string> named;  // The text of bos_token, eos_token and so on.
  size_t listed_ids = 0;  // Later ones are of special tokens to which no file gives an id.

  int32_t added_id(std::string_view text) const {
    const auto found = added.find(text);
    return found == added.end() ? no_token : found->second.id;
  }
};

}  // namespace tinyfuse
