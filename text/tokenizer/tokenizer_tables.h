// Holds the pipeline that a tokenizer's files describe.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/models.h"
#include "text/tokenizer/normalizers.h"
#include "text/tokenizer/pre_tokenizers.h"

namespace tinyfuse {

// Puts special tokens around a text, or around a pair of texts.
struct PostProcessor {
  static constexpr int32_t kFirstText = -2;
  static constexpr int32_t kSecondText = -3;
  struct Item {
    int32_t id;  // of a token, or one of those two
    int32_t type_id;
  };
  using Template = std::vector<Item>;

  Template single = {{kFirstText, 0}};
  Template pair = {{kFirstText, 0}, {kSecondText, 1}};  // Empty if the files give none.
  bool trims_offsets = false;                           // They leave out a token's outer spaces,
  bool keeps_prefix_space = false;                      // but for one at the start of the text.

  // "first A last", which a pair follows with "between B last". Each of the three may be no_token.
  void wrap(int32_t first, int32_t last, int32_t between, int32_t second_type_id);
};

// Turns spellings into text. They pass through the fields in their order here.
struct TokenDecoder {
  std::string marker;  // Unless it is empty, it becomes `space`, or `first_space` in a first token.
  std::string space;
  std::string first_space;
  bool joins_with_spaces = false;           // A space goes before each token but the first,
  std::optional<std::string> continuation;  // or takes the place of this prefix.
  bool cleans_tokens = false;  // Drops the space before punctuation and contractions, in a token.
  bool byte_fallback = false;  // A token such as <0x0A> is a byte.
  std::string strip;           // Is dropped from the start of the text, up to `strip_count` times.
  int64_t strip_count = 0;
  bool cleans_text = false;  // As cleans_tokens, across tokens.
};

// Text passes through the first fields in their order here.
struct TokenizerTables {
  AddedTokens raw_tokens;
  std::vector<Normalizer> normalizers;
  AddedTokens normalized_tokens;
  std::vector<PreTokenizer> pre_tokenizers;
  std::variant<Bpe, WordPiece, Unigram> model;
  bool truncates_left = false;
  PostProcessor post_processor;

  std::vector<std::string> spellings;  // By id, and empty where there is no token.
  TokenDecoder decoder;

  AddedTokens::ByText added;    // As the files spell them. The two indexes above are made of these.
  bool splits_special = false;  // Special tokens stay text.
  std::map<std::string, std::string> named;  // The text of bos_token, eos_token and so on.
  size_t listed_ids = 0;  // Later ones are of special tokens to which no file gives an id.
  std::vector<int32_t> first_tokens;  // Those before the text in the template for one.
  std::optional<int64_t> max_length;
  bool gives_type_ids = false;

  const TokenTrie& vocabulary() const {
    return std::visit([](const auto& each) -> const TokenTrie& { return each.vocabulary; }, model);
  }
  bool is_byte_level() const {
    const auto* bpe = std::get_if<Bpe>(&model);
    return bpe != nullptr && bpe->is_byte_level;
  }
  std::string spell(std::string_view text) const {
    return is_byte_level() ? spell_bytes(text) : std::string(text);
  }
  int32_t added_id(std::string_view text) const {
    const auto found = added.find(text);
    return found == added.end() ? no_token : found->second.id;
  }
  int32_t named_id(const std::string& name) const {
    const auto found = named.find(name);
    return found == named.end() ? no_token : added_id(found->second);
  }
};

}  // namespace tinyfuse
