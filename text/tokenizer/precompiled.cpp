// Applies SentencePiece's precompiled table as Hugging Face does: to a short grapheme whole, and
// otherwise to each character.
#include <openssl/evp.h>
#include <utf8proc.h>

#include <cstring>

#include "support/error.h"
#include "support/utf8.h"
#include "text/tokenizer/normalizers.h"
#include "text/unicode.h"

namespace tinyfuse::normalizers {
namespace {

constexpr size_t kLongestGrapheme = 5;  // in bytes, of those that are looked up whole

[[noreturn]] void fail_as_damaged() { fail("\"precompiled_charsmap\" is damaged"); }

// Padding gives NULs at the end, which are harmless here.
std::string from_base64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  const int size =
      EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()),
                      reinterpret_cast<const uint8_t*>(text.data()), static_cast<int>(text.size()));
  if (size < 0) fail_as_damaged();
  bytes.resize(size);
  return bytes;
}

size_t end_of_grapheme(std::string_view text, size_t at) {
  int32_t state = 0;
  Character last = first_character(text.substr(at));
  for (at += last.length; at < text.size(); at += last.length) {
    const Character next = first_character(text.substr(at));
    if (utf8proc_grapheme_break_stateful(static_cast<int32_t>(last.code),
                                         static_cast<int32_t>(next.code), &state))
      break;
    last = next;
  }
  return at;
}

}  // namespace

// The table is the trie's size in bytes, the trie, and the replacements.
Precompiled::Precompiled(std::string_view base64) {
  const std::string bytes = from_base64(base64);
  uint32_t size = 0;
  if (bytes.size() < sizeof size) fail_as_damaged();
  std::memcpy(&size, bytes.data(), sizeof size);
  if (size == 0 || size % sizeof(uint32_t) != 0 || size > bytes.size() - sizeof size)
    fail_as_damaged();
  units_.resize(size / sizeof(uint32_t));
  std::memcpy(units_.data(), bytes.data() + sizeof size, size);
  replacements_ = bytes.substr(sizeof size + size);
  with_error_context("\"precompiled_charsmap\"", [&] { require_utf8(replacements_); });
  for (char byte = ' '; byte <= '~'; ++byte) is_plain_[byte] = !replacement_of({&byte, 1});
}

// The shortest key that starts `part` decides for all of it. A unit has the format of darts-clone.
std::optional<std::string_view> Precompiled::replacement_of(std::string_view part) const {
  constexpr uint32_t kIsValue = 1U << 31;
  constexpr uint32_t kHasValue = 1U << 8;
  constexpr uint32_t kIsFar = 1U << 9;
  const auto offset_of = [](uint32_t unit) { return unit >> 10 << ((unit & kIsFar) != 0 ? 8 : 0); };
  uint32_t node = offset_of(units_[0]);
  for (const char each : part) {
    const auto byte = static_cast<uint8_t>(each);
    node ^= byte;
    if (byte == 0 || node >= units_.size()) break;
    const uint32_t unit = units_[node];
    if ((unit & (kIsValue | 0xFF)) != byte) break;
    node ^= offset_of(unit);
    if ((unit & kHasValue) == 0) continue;
    const size_t place = node < units_.size() ? units_[node] & ~kIsValue : SIZE_MAX;
    if (place >= replacements_.size() || !starts_character(replacements_[place])) fail_as_damaged();
    return replacements_.c_str() + place;
  }
  return std::nullopt;
}

// The nth new character has the nth old one as its origin, or else the last.
bool Precompiled::replace(std::string_view text, size_t start, size_t end,
                          TextRewriter& out) const {
  const std::optional<std::string_view> found = replacement_of(text.substr(start, end - start));
  for (std::string_view rest = found.value_or(""); !rest.empty();) {
    const size_t length = first_character(rest).length;
    out.put(rest.substr(0, length), start);
    rest.remove_prefix(length);
    const size_t next = start + first_character(text.substr(start)).length;
    if (next < end) start = next;
  }
  return found.has_value();
}

void Precompiled::apply(std::string_view text, TextRewriter& out) const {
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    while (at < text.size() && is_plain_[static_cast<uint8_t>(text[at])]) ++at;
    if (at > start && at < text.size()) --at;  // The last may start a longer grapheme.
    out.keep(start, at);
    if (at == text.size()) break;
    const size_t end = end_of_grapheme(text, at);
    if (end - at <= kLongestGrapheme && replace(text, at, end, out)) at = end;
    while (at < end) {
      const size_t next = at + first_character(text.substr(at)).length;
      if (!replace(text, at, next, out)) out.keep(at, next);
      at = next;
    }
  }
}

}  // namespace tinyfuse::normalizers
