// Decodes tokens as a stream. Whole texts go the same way, so the two cannot differ.
#include <algorithm>
#include <array>
#include <charconv>

#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_tables.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace {

// What cleaning replaces, in order.
struct Cleanup {
  std::string_view old_text;
  std::string_view new_text;
  bool only_in_tokens = false;
};
constexpr std::array<Cleanup, 11> kCleanups = {{{" .", "."},
                                                {" ?", "?"},
                                                {" !", "!"},
                                                {" ,", ","},
                                                {" ' ", "'"},
                                                {" n't", "n't"},
                                                {" 'm", "'m"},
                                                {" do not", " don't", true},
                                                {" 's", "'s"},
                                                {" 've", "'ve"},
                                                {" 're", "'re"}}};

// Replaces in a stream. An end that more text could make into a match waits in `held`.
std::string clean_stream(const Cleanup& cleanup, std::string& held, std::string_view text) {
  std::string cleaned;
  for (const char byte : text) {
    held += byte;
    for (; !cleanup.old_text.starts_with(held); held.erase(0, 1)) cleaned += held[0];
    if (held.size() < cleanup.old_text.size()) continue;
    cleaned += cleanup.new_text;
    held.clear();
  }
  return cleaned;
}

std::optional<char> fallback_byte(std::string_view text) {
  if (text.size() != 6 || !text.starts_with("<0x") || !text.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&text[3], &text[5], byte, 16).ptr != &text[5]) return std::nullopt;
  return static_cast<char>(byte);
}

struct DecodedToken {
  std::string bytes;
  bool is_raw;  // They may be part of a character.
};

// Nothing for an id that has no token.
std::optional<DecodedToken> decode_token(const TokenizerTables& tables, int32_t id, bool is_first) {
  if (id < 0 || id >= tables.spellings.size() || tables.spellings[id].empty()) return std::nullopt;
  std::string text = tables.spellings[id];
  if (tables.is_byte_level()) return {{bytes_spelled(text).value_or(text), true}};
  const TokenDecoder& decoder = tables.decoder;
  if (!decoder.marker.empty())
    replace_all(text, decoder.marker, is_first ? decoder.first_space : decoder.space);
  if (decoder.joins_with_spaces && !is_first) {
    const bool continues = decoder.continuation && text.starts_with(*decoder.continuation);
    text = continues ? text.substr(decoder.continuation->size()) : " " + text;
  }
  if (decoder.cleans_tokens) {
    for (const Cleanup& cleanup : kCleanups) replace_all(text, cleanup.old_text, cleanup.new_text);
  }
  if (const std::optional<char> byte = decoder.byte_fallback ? fallback_byte(text) : std::nullopt)
    return {{std::string(1, *byte), true}};
  return {{std::move(text), false}};
}

}  // namespace

std::string Tokenizer::decode(std::span<const int32_t> tokens) const {
  StreamDecoder stream(*this);
  std::string text;
  for (const int32_t token : tokens) text += stream.push(token);
  return text += stream.finish();
}

std::string Tokenizer::bytes_of(int32_t token) const {
  return decode_token(*tables_, token, false).value_or(DecodedToken{}).bytes;
}

StreamDecoder::StreamDecoder(const Tokenizer& tokenizer, std::span<const int32_t> prompt)
    : tables_(tokenizer.tables_),
      is_first_(prompt.empty() || std::ranges::equal(prompt, tables_->first_tokens)),
      to_strip_(is_first_ ? tables_->decoder.strip_count : 0),
      held_(tables_->decoder.cleans_text ? kCleanups.size() : 0) {}

std::string StreamDecoder::push(int32_t token) {
  const std::optional<DecodedToken> decoded = decode_token(*tables_, token, is_first_);
  if (!decoded) return "";
  is_first_ = false;
  if (!decoded->is_raw) return tidy(drop_pending() + decoded->bytes, false);
  pending_ += decoded->bytes;
  return tidy(take_characters(pending_, tables_->decoder.byte_fallback), false);
}

std::string StreamDecoder::finish() { return tidy(drop_pending(), true); }

std::string StreamDecoder::drop_pending() {
  if (pending_.empty()) return "";
  pending_ += ' ';  // It ends the character too soon.
  std::string text = take_characters(pending_, tables_->decoder.byte_fallback);
  text.pop_back();
  return text;
}

std::string StreamDecoder::tidy(std::string text, bool is_last) {
  const std::string& strip = tables_->decoder.strip;
  for (; to_strip_ > 0 && text.starts_with(strip); --to_strip_) text.erase(0, strip.size());
  if (!text.empty()) to_strip_ = 0;
  for (size_t i = 0; i < held_.size(); ++i) {
    if (!kCleanups[i].only_in_tokens) text = clean_stream(kCleanups[i], held_[i], text);
    if (is_last) text += std::exchange(held_[i], {});
  }
  return text;
}

}  // namespace tinyfuse
