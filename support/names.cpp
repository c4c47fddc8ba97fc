// Identifiers keep only ASCII letters and digits, with single underscores between them.
#include "support/names.h"

#include <algorithm>
#include <vector>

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

std::string comment_text(std::string_view text) {
  std::string safe(text);
  std::replace_if(
      safe.begin(), safe.end(), [](char c) { return c < ' ' || c > '~' || c == '\\'; }, '?');
  return safe;
}

}  // namespace tinyfuse
