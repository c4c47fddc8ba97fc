// Escapes text for HTML, and highlights CUDA with a minimal lexer.
#include "report/markup.h"

#include <algorithm>
#include <set>

#include "support/names.h"

namespace tinyfuse {
namespace {

std::string_view class_of_word(std::string_view word) {
  static const std::set<std::string_view> keywords = {"DEVICE",
                                                      "__device__",
                                                      "__global__",
                                                      "__grid_constant__",
                                                      "__launch_bounds__",
                                                      "__restrict__",
                                                      "__shared__",
                                                      "alignas",
                                                      "asm",
                                                      "break",
                                                      "class",
                                                      "const",
                                                      "constexpr",
                                                      "continue",
                                                      "do",
                                                      "else",
                                                      "extern",
                                                      "false",
                                                      "for",
                                                      "if",
                                                      "operator",
                                                      "reinterpret_cast",
                                                      "requires",
                                                      "return",
                                                      "sizeof",
                                                      "static",
                                                      "static_assert",
                                                      "static_cast",
                                                      "struct",
                                                      "template",
                                                      "true",
                                                      "typename",
                                                      "using",
                                                      "volatile",
                                                      "while"};
  static const std::set<std::string_view> types = {
      "Index", "Vector", "auto", "bf16",  "bool", "char", "f16",      "float",
      "i64",   "i8",     "int",  "short", "u32",  "u64",  "unsigned", "void"};
  return keywords.contains(word) ? "keyword" : types.contains(word) ? "type" : "";
}

// The length and the class of the token that the text starts with.
std::pair<size_t, std::string_view> next_token(std::string_view text) {
  const auto run_of = [&](auto belongs) -> size_t {
    return std::find_if_not(text.begin() + 1, text.end(), belongs) - text.begin();
  };
  if (text.starts_with("//")) return {run_of([](char c) { return c != '\n'; }), "comment"};
  if (text[0] == '#') return {run_of(is_word_character), "directive"};
  if (text[0] == '"') {
    size_t end = 1;
    while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
    return {std::min(end + 1, text.size()), "string"};
  }
  if (text[0] >= '0' && text[0] <= '9')
    return {run_of([](char c) { return is_word_character(c) || c == '.'; }), "number"};
  if (!is_word_character(text[0])) return {1, ""};
  const size_t length = run_of(is_word_character);
  return {length, class_of_word(text.substr(0, length))};
}

}  // namespace

Markup escape(std::string_view text) {
  Markup result;
  for (const char c : text) {
    const bool is_special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    result.text += is_special ? fmt::format("&#{};", int{c}) : std::string(1, c);
  }
  return result;
}

Markup highlight(std::string_view source) {
  Markup result;
  while (!source.empty()) {
    const auto [length, kind] = next_token(source);
    const std::string_view token = source.substr(0, length);
    result += kind.empty() ? escape(token) : markup(R"(<span class="{}">{}</span>)", kind, token);
    source.remove_prefix(length);
  }
  return result;
}

}  // namespace tinyfuse
