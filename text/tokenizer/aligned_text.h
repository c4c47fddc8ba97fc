// Carries text through a tokenizer's steps, and on request, where each byte of it came from.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tinyfuse {

using TextRange = std::pair<int32_t, int32_t>;  // of bytes in the caller's text

// A view of valid UTF-8.
struct AlignedText {
  std::string_view text;
  // For each byte, the character that it came from. Null unless offsets are wanted.
  const TextRange* origins = nullptr;
  size_t first_bytes = 0;  // How many at its start came from the caller's first character.

  AlignedText slice(size_t start, size_t end) const {
    return {text.substr(start, end - start), origins != nullptr ? origins + start : nullptr,
            first_bytes > start ? first_bytes - start : 0};
  }
};

struct AlignedTokens {
  std::vector<int32_t> ids;
  std::vector<TextRange> ranges;  // Empty unless offsets are wanted.

  // The token stands for the bytes of `word` from `start` to `end`, which is later.
  void add(int32_t id, const AlignedText& word, size_t start, size_t end) {
    ids.push_back(id);
    if (word.origins != nullptr)
      ranges.emplace_back(word.origins[start].first, word.origins[end - 1].second);
  }
};

// Builds a changed copy of a text, from left to right. Places are bytes of that source.
class TextRewriter {
 public:
  // Fails if the copy outgrows `most` bytes.
  explicit TextRewriter(const AlignedText& source, size_t most = SIZE_MAX);

  void keep(size_t start, size_t end);
  void put(std::string_view text, size_t origin);  // new text, for the character at that place
  void put(char32_t code, size_t origin);
  void keep_all_replacing(std::string_view old_text, std::string_view new_text);

  AlignedText result() const {
    return {text_, source_.origins != nullptr ? origins_.data() : nullptr, first_bytes_};
  }

 private:
  void append(std::string_view text);

  AlignedText source_;
  size_t most_;
  std::string text_;
  std::vector<TextRange> origins_;
  size_t first_bytes_ = 0;
};

}  // namespace tinyfuse
