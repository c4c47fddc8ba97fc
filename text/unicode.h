// Provides the little of Unicode that a tokenizer needs: UTF-8 and a few character classes.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tinyfuse {

struct Character {
  enum class Form { whole, cut_off, invalid };
  Form form;
  size_t length;  // In bytes, at least 1. If not whole, the longest start of a valid character.
  char32_t code;  // Only if whole.
};

// Both need text that is not empty; the second needs valid UTF-8.
Character first_character(std::string_view bytes);
Character last_character(std::string_view text);

// Fails, naming the first byte that belongs to no character.
void require_utf8(std::string_view bytes);

// Removes from `bytes` all but a last character that more bytes could complete, and gives it as
// valid UTF-8. Each invalid part becomes one U+FFFD, as the Unicode standard recommends, or
// else one for each of its bytes.
std::string take_characters(std::string& bytes, bool replaces_each_byte = false);

constexpr std::string_view replacement_character = "\xEF\xBF\xBD";

std::string to_utf8(char32_t code);

// `old_text` must not be empty.
void replace_all(std::string& text, std::string_view old_text, std::string_view new_text);

// Of valid UTF-8.
std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

constexpr bool is_ascii(char byte) { return (byte & 0x80) == 0; }
bool is_punctuation(char32_t code);
bool is_white_space(char32_t code);
bool is_word_character(char32_t code);

}  // namespace tinyfuse
