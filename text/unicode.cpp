// Decodes UTF-8 and normalises to NFC. A stream must tell a cut-off character from an invalid one.
#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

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
    const Character character = first_character(bytes.substr(at));
    if (character.form != Character::Form::whole) {
      fail("the text is not valid UTF-8 at byte {} (0x{:02X}). Convert it, for example with iconv.",
           at, static_cast<uint8_t>(bytes[at]));
    }
    at += character.length;
  }
}

std::string take_characters(std::string& bytes) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const Character character = first_character(rest);
    if (character.form == Character::Form::cut_off) break;
    const bool whole = character.form == Character::Form::whole;
    text += whole ? rest.substr(0, character.length) : replacement_character;
    rest.remove_prefix(character.length);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

// utf8proc_map would do, but that it orders a run of combining marks in quadratic time.
std::string to_nfc(std::string_view text) {
  constexpr auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);
  std::vector<utf8proc_int32_t> codes;
  codes.reserve(text.size() + 1);
  while (!text.empty()) {
    const Character character = first_character(text);
    text.remove_prefix(character.length);
    std::array<utf8proc_int32_t, 8> parts{};  // Unicode promises at most 4.
    const utf8proc_ssize_t count =
        utf8proc_decompose_char(static_cast<utf8proc_int32_t>(character.code), parts.data(),
                                parts.size(), options, nullptr);
    if (count < 0 || count > parts.size()) internal_error("cannot decompose a character");
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  const auto class_of = [](int32_t code) { return utf8proc_get_property(code)->combining_class; };
  for (auto start = codes.begin(); start != codes.end();) {
    const auto end = std::ranges::find(start + 1, codes.end(), 0, class_of);
    if (end - start > 1) std::ranges::stable_sort(start, end, {}, class_of);
    start = end;
  }
  codes.push_back(0);  // The codes turn into UTF-8 in place, with a NUL after them.
  const utf8proc_ssize_t length = utf8proc_reencode(codes.data(), std::ssize(codes) - 1, options);
  if (length < 0) internal_error("cannot normalise the text: {}", utf8proc_errmsg(length));
  return {reinterpret_cast<const char*>(codes.data()), static_cast<size_t>(length)};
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
