// Patterns on PCRE2, made to agree with Oniguruma, for which tokenizer files are written.
#include "text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cstdint>
#include <string>

#include "support/error.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace {

std::string message_of(int status) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(status, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// PCRE2's \s takes in U+180E, which Unicode and Oniguruma do not count as white space.
std::string spell_out_white_space(std::string_view source) {
  const std::string members = R"(\t-\r\x{85}\p{Z})";
  std::string result;
  bool in_class = false;
  while (!source.empty()) {
    const std::string_view item = source.substr(0, source[0] == '\\' ? 2 : 1);
    source.remove_prefix(item.size());
    if (item == "[" || item == "]") in_class = item == "[";
    if (item == "\\s") {
      result += in_class ? members : "[" + members + "]";
    } else if (item == "\\S") {
      result += in_class ? R"(\S\x{180E})" : "[^" + members + "]";
    } else {
      result += item;
    }
  }
  return result;
}

}  // namespace

Pattern::Pattern(std::string_view source, Syntax syntax) {
  const bool literal = syntax == Syntax::literal;
  const std::string spelled = literal ? std::string(source) : spell_out_white_space(source);
  const uint32_t options =
      literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  int status = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(spelled.data()), spelled.size(),
                            PCRE2_UTF | options, &status, &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("cannot compile the pattern \"{}\": {}", source, message_of(status));
  // Where this fails, matching falls back to the interpreter.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

void Pattern::split(std::string_view text,
                    const std::function<void(std::string_view, bool)>& visit) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  size_t visited = 0;
  for (size_t from = 0; from < text.size();) {
    // Checking the UTF-8 again at each match would take quadratic time.
    const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                   text.size(), from, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) fail("cannot split the text into words: {}", message_of(status));
    const size_t start = pcre2_get_ovector_pointer(match.get())[0];
    const size_t end = pcre2_get_ovector_pointer(match.get())[1];
    if (start > visited) visit(text.substr(visited, start - visited), false);
    if (end > start) visit(text.substr(start, end - start), true);
    visited = end;
    from = end;
    if (end == start && end < text.size()) from += first_character(text.substr(end)).length;
  }
  if (visited < text.size()) visit(text.substr(visited), false);
}

}  // namespace tinyfuse
