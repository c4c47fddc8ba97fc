// Declares the steps that cut a text into words, which the model then encodes one by one.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <variant>

#include "text/tokenizer/aligned_text.h"
#include "text/tokenizer/pattern.h"

namespace tinyfuse {
namespace pre_tokenizers {

struct Split {
  enum class Matches { isolated, removed, merged_with_previous, merged_with_next };
  Pattern pattern;
  Matches matches = Matches::isolated;
  bool inverts = false;  // What lies between the matches counts as the matches.
};

// Cuts at white space, and drops it.
struct WhitespaceSplit {
  bool isolates_punctuation = false;  // as BERT does
};

// Spells each space as `marker`, as SentencePiece does.
struct Metaspace {
  enum class Prepend { always, first, never };  // To which pieces that start with no marker.
  std::string marker;
  Prepend prepend = Prepend::always;
  bool splits = true;  // before each marker
};

// The last step of a byte-level tokenizer. The model does the spelling of the bytes.
struct ByteLevel {
  bool adds_prefix_space = false;  // To each piece that starts with none.
  std::optional<Split> words;
};

}  // namespace pre_tokenizers

using PreTokenizer = std::variant<pre_tokenizers::Split, pre_tokenizers::WhitespaceSplit,
                                  pre_tokenizers::Metaspace, pre_tokenizers::ByteLevel>;

// Visits the words in order. None is empty.
void pre_tokenize(std::span<const PreTokenizer> steps, const AlignedText& text,
                  const std::function<void(const AlignedText&)>& visit);

}  // namespace tinyfuse
