// Reads the value of a flag. Each function throws an Error that says what was expected.
#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "support/error.h"

namespace tinyfuse::cli {

inline constexpr int32_t kLargestCount = std::numeric_limits<int32_t>::max();

// Decimal only, and all of the text. NaN is in no range.
template <class Number>
Number parse_number(const std::string& text, Number low, Number high, std::string_view expected) {
  Number value{};
  const char* end = text.data() + text.size();
  const std::from_chars_result parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end || !(value >= low && value <= high)) {
    fail("\"{}\" is not {}", text, expected);
  }
  return value;
}

inline int32_t parse_count(const std::string& text, int32_t low) {
  return parse_number(text, low, kLargestCount,
                      fmt::format("a whole number from {} to {}", low, kLargestCount));
}

inline std::pair<std::string, std::string> parse_assignment(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos) fail("\"{}\" is not NAME=VALUE", text);
  return {text.substr(0, equals), text.substr(equals + 1)};
}

inline std::string parse_name(const std::string& text, const std::vector<std::string>& names) {
  if (std::ranges::count(names, text) == 0)
    fail("\"{}\" is not {}{}", text, names.size() > 1 ? "one of " : "", fmt::join(names, ", "));
  return text;
}

template <class Value>
Value parse_choice(const std::string& text,
                   const std::vector<std::pair<std::string, Value>>& choices) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  return choices[std::ranges::find(names, parse_name(text, names)) - names.begin()].second;
}

// Such as 4096, 500MB or 1.5 GiB.
inline int64_t parse_bytes(const std::string& text) {
  const size_t end = std::min(text.find_first_not_of("0123456789."), text.size());
  std::string unit = text.substr(std::min(text.find_first_not_of(' ', end), text.size()));
  for (char& letter : unit)
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  const std::map<std::string, double> units = {{"", 1},         {"B", 1},       {"KB", 1e3},
                                               {"MB", 1e6},     {"GB", 1e9},    {"KIB", 0x1p10},
                                               {"MIB", 0x1p20}, {"GIB", 0x1p30}};
  double number = 0;
  const std::from_chars_result parsed = std::from_chars(text.data(), text.data() + end, number);
  const double bytes = units.contains(unit) ? number * units.at(unit) : 0;
  if (parsed.ptr != text.data() + end || !(bytes >= 1 && bytes <= 0x1p50))
    fail("\"{}\" is not a size such as 500MB, 8GB or 1.5GiB", text);
  return static_cast<int64_t>(bytes);
}

}  // namespace tinyfuse::cli
