// Decodes UTF-8 and classes characters. A stream must tell a cut-off character from an invalid one.
#include "text/unicode.h"

#include <utf8proc.h>

#include <array>
#include <cstdint>

#include "support/error.h"
#include "support/utf8.h"

namespace tinyfuse {

Character first_character(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {Character::Form::whole, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {Character::Form::invalid, 1, 0};
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7F >> length);
  for (size_t i = 1; i < length; ++i) {
    if (i == bytes.size()) return {Character::Form::cut_off, i, 0};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < low || byte > high) return {Character::Form::invalid, i, 0};
    code = code << 6 | (byte & 0x3F);
    low = 0x80;
    high = 0xBF;
  }
  return {Character::Form::whole, length, code};
}

Character last_character(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && !starts_character(text[start])) --start;
  return first_character(text.substr(start));
}

void require_utf8(std::string_view bytes) {
  for (size_t at = 0; at < bytes.size();) {
    if (is_ascii(bytes[at])) {
      ++at;
      continue;
    }
    const Character character = first_character(bytes.substr(at));
    if (character.form != Character::Form::whole) {
      fail("the text is not valid UTF-8 at byte {} (0x{:02X}). Convert it, for example with iconv.",
           at, static_cast<uint8_t>(bytes[at]));
    }
    at += character.length;
  }
}

std::string take_characters(std::string& bytes, bool replaces_each_byte) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const Character character = first_character(rest);
    if (character.form == Character::Form::cut_off) break;
    const bool whole = character.form == Character::Form::whole;
    text += whole ? rest.substr(0, character.length) : replacement_character;
    rest.remove_prefix(!whole && replaces_each_byte ? 1 : character.length);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

std::string to_utf8(char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  return {bytes.begin(), bytes.begin() + length};
}

void replace_all(std::string& text, std::string_view old_text, std::string_view new_text) {
  for (size_t at = 0; (at = text.find(old_text, at)) != std::string::npos; at += new_text.size())
    text.replace(at, old_text.size(), new_text);
}

std::string_view without_leading_space(std::string_view text) {
  while (!text.empty() && is_white_space(first_character(text).code))
    text.remove_prefix(first_character(text).length);
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty() && is_white_space(last_character(text).code))
    text.remove_suffix(last_character(text).length);
  return text;
}

bool is_punctuation(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO;
}

bool is_white_space(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  const bool separator = category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
  return separator || (code >= '\t' && code <= '\r') || code == 0x85;
}

bool is_word_character(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  // The range holds letters, marks, digits and letter-like numbers.
  if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) return true;
  const bool joiner = code == 0x200C || code == 0x200D;
  return joiner || category == UTF8PROC_CATEGORY_PC;
}

}  // namespace tinyfuse
