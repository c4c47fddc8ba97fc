// Runs patterns on PCRE2, made to agree with Oniguruma, for which tokenizer files are written.
#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "support/error.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace {

template <class Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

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
    // Oniguruma reads these as a union and an intersection, and PCRE2 as plain characters.
    if (in_class && (item == "[" || (item == "&" && source.starts_with('&'))))
      fail("a pattern with [ or && inside a character class is not supported");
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
  if (!code_) fail("cannot compile the pattern \"{:.200}\": {}", source, message_of(status));
  // Where this fails, matching falls back to the interpreter.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

bool Pattern::may_match_nothing() const {
  uint32_t may = 0;
  pcre2_pattern_info(code_.get(), PCRE2_INFO_MATCHEMPTY, &may);
  return may != 0;
}

void Pattern::split(std::string_view text,
                    const std::function<void(size_t, size_t, bool)>& visit) const {
  const Owned<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  // A sound pattern may backtrack over the whole text, so its limits grow with the text.
  const Owned<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                          pcre2_match_context_free);
  if (!match || !limits) throw std::bad_alloc();
  const size_t budget = 100'000 + 64 * text.size();  // in steps, and in bytes of stack
  pcre2_set_match_limit(limits.get(), std::min<size_t>(budget, UINT32_MAX));
  Owned<pcre2_jit_stack> stack(nullptr, pcre2_jit_stack_free);
  size_t visited = 0;
  for (size_t from = 0; from < text.size();) {
    // Checking the UTF-8 again at each match would take quadratic time.
    const int status =
        pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                    PCRE2_NO_UTF_CHECK, match.get(), limits.get());
    if (status == PCRE2_ERROR_JIT_STACKLIMIT && !stack) {
      stack.reset(pcre2_jit_stack_create(budget, budget, nullptr));
      pcre2_jit_stack_assign(limits.get(), nullptr, stack.get());
      if (stack) continue;
    }
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) {
      fail("the tokenizer's pattern cannot cut the text into words: {}. Give a shorter text.",
           message_of(status));
    }
    const size_t start = pcre2_get_ovector_pointer(match.get())[0];
    const size_t end = pcre2_get_ovector_pointer(match.get())[1];
    if (start > visited) visit(visited, start, false);
    if (end > start) visit(start, end, true);
    visited = end;
    from = end;
    if (end == start && end < text.size()) from += first_character(text.substr(end)).length;
  }
  if (visited < text.size()) visit(visited, text.size(), false);
}

}  // namespace tinyfuse
