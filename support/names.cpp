// Makes identifiers and safe comments. An identifier has only ASCII letters, digits and single "_".
#include "support/names.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "support/utf8.h"

namespace tinyfuse {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

std::string plain_words(std::string_view text) {
  std::string words;
  for (char c : text) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
    if (is_digit(c) || (c >= 'a' && c <= 'z')) {
      words += c;
    } else if (!words.empty() && words.back() != '_') {
      words += '_';
    }
  }
  if (words.ends_with('_')) words.pop_back();
  return words;
}

}  // namespace

std::string identifier_of(std::string_view name, int parts) {
  constexpr size_t kLongest = 32;
  std::string identifier;
  while (!name.empty() && parts > 0) {
    const size_t dot = name.rfind('.');
    const std::string part = plain_words(name.substr(dot + 1));
    name = name.substr(0, dot == std::string_view::npos ? 0 : dot);
    if (std::all_of(part.begin(), part.end(), is_digit)) {
      // A single letter before a layer's number only names the list of layers.
      if (!identifier.empty() && name.size() == 1) break;
      continue;
    }
    identifier.insert(0, identifier.empty() ? part : part + "_");
    --parts;
  }
  identifier = plain_words(identifier.substr(0, kLongest));
  if (identifier.empty()) return "value";
  return is_digit(identifier[0]) ? "value_" + identifier : identifier;
}

std::string without_layer(std::string_view name) {
  size_t kept = 0;
  for (size_t start = 0, dot = name.find('.'); dot != std::string_view::npos;
       start = dot + 1, dot = name.find('.', start)) {
    const std::string_view part = name.substr(start, dot - start);
    if (!part.empty() && dot + 1 < name.size() && std::ranges::all_of(part, is_digit))
      kept = dot + 1;
  }
  return std::string(name.substr(kept));
}

std::string claim_name(const std::string& wanted, std::set<std::string>& taken) {
  std::string name = wanted;
  // Counting on from the number of names keeps a long run of equal wishes linear.
  constexpr size_t kTidyTries = 32;
  for (size_t number = 2; !taken.insert(name).second; ++number) {
    if (number == kTidyTries) number = std::max(number, taken.size());
    name = wanted + "_" + std::to_string(number);
  }
  return name;
}

bool add_once(std::vector<std::string>& names, const std::string& name) {
  const bool is_new = std::ranges::count(names, name) == 0;
  if (is_new) names.push_back(name);
  return is_new;
}

bool is_word_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_';
}

std::string printable(std::string_view text) {
  // UTF-8 sorts as its characters do.
  constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kControls = {
      {{{"\0", 1}, "\x1f"},
       {"\x7f", "\xc2\x9f"},
       {"\xe2\x80\x8e", "\xe2\x80\x8f"},    // U+200E and U+200F
       {"\xe2\x80\xa8", "\xe2\x80\xae"},    // U+2028 to U+202E
       {"\xe2\x81\xa6", "\xe2\x81\xa9"}}};  // U+2066 to U+2069
  std::string safe;
  while (!text.empty()) {
    size_t length = 1;
    while (length < text.size() && !starts_character(text[length])) ++length;
    const std::string_view character = text.substr(0, length);
    const bool is_control = std::ranges::any_of(kControls, [&](const auto& range) {
      return character >= range.first && character <= range.second;
    });
    safe += is_control ? "?" : character;
    text.remove_prefix(length);
  }
  return safe;
}

std::string comment_text(std::string_view text) {
  std::string safe = printable(text);
  std::replace(safe.begin(), safe.end(), '\\', '?');
  return safe;
}

}  // namespace tinyfuse
