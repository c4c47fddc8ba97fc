// Declares the steps that rewrite a text before it is cut into words.
#pragma once

#include <bitset>
#include <optional>
#include <span>
#include <variant>

#include "text/tokenizer/aligned_text.h"
#include "text/tokenizer/pattern.h"

namespace tinyfuse {
namespace normalizers {

struct UnicodeForm {
  bool composes = true;        // NFC or NFKC
  bool compatibility = false;  // NFKC or NFKD
};

// Changes each character by itself, in the order of these fields.
struct CharacterMap {
  enum class Marks { keep, drop_nonspacing, drop_all };
  bool cleans = false;        // Drops control characters, and makes all white space a space.
  bool pads_chinese = false;  // Puts spaces around each CJK ideograph.
  Marks marks = Marks::keep;
  bool lowercases = false;
};

struct Replace {
  Pattern pattern;
  std::string content;
};

struct Prepend {
  std::string content;
};

struct Strip {
  bool left;
  bool right;
};

// SentencePiece's table of replacements, which is mostly NFKC.
class Precompiled {
 public:
  explicit Precompiled(std::string_view base64);
  void apply(std::string_view text, TextRewriter& out) const;

 private:
  std::optional<std::string_view> replacement_of(std::string_view part) const;
  bool replace(std::string_view text, size_t start, size_t end, TextRewriter& out) const;

  std::vector<uint32_t> units_;  // A double-array trie, whose values are places in replacements_.
  std::string replacements_;     // A NUL ends each.
  std::bitset<256> is_plain_;    // The ASCII characters that stay as they are.
};

}  // namespace normalizers

using Normalizer =
    std::variant<normalizers::UnicodeForm, normalizers::CharacterMap, normalizers::Replace,
                 normalizers::Prepend, normalizers::Strip, normalizers::Precompiled>;

std::vector<Normalizer> bert_normalizer(bool cleans, bool pads_chinese, bool strips_accents,
                                        bool lowercases);

// The result is `text` itself if there is no step, and otherwise lies in `storage`.
AlignedText normalize(std::span<const Normalizer> steps, AlignedText text,
                      std::optional<TextRewriter>& storage);

}  // namespace tinyfuse
