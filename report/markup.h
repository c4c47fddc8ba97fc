// Holds HTML and SVG in a type of their own. A string becomes markup only by being escaped, so a
// name from a graph cannot be taken for a tag.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <type_traits>

namespace tinyfuse {

struct Markup {
  std::string text;

  Markup& operator+=(const Markup& more) {
    text += more.text;
    return *this;
  }
};

Markup escape(std::string_view text);

// Numbers and markup go in as they are, and anything else is escaped.
template <class Value>
auto embedded(const Value& value) {
  if constexpr (std::is_arithmetic_v<Value>) {
    return value;
  } else if constexpr (std::is_same_v<Value, Markup>) {
    return value.text;
  } else {
    return escape(value).text;
  }
}

// As fmt::format. Attributes must be in quotes.
template <class... Values>
Markup markup(fmt::format_string<decltype(embedded(std::declval<Values>()))...> format,
              Values&&... values) {
  return {fmt::format(format, embedded(values)...)};
}

// CUDA, with a span around each comment, string, number, directive and keyword.
Markup highlight(std::string_view source);

}  // namespace tinyfuse
