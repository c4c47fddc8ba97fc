// Stands in for the fmt library, which the runtime uses only for its messages. Each pair of braces
// takes the next argument, and what is between them is ignored.
#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace fmt {

template <class...>
struct Pattern {
  using Text = std::string_view;
};
template <class... Arguments>
using format_string = typename Pattern<Arguments...>::Text;

template <class... Arguments>
std::string format(std::string_view pattern, const Arguments&... arguments) {
  std::ostringstream text;
  [[maybe_unused]] const auto add = [&](const auto& argument) {
    text << pattern.substr(0, pattern.find('{')) << argument;
    pattern.remove_prefix(pattern.find('}') + 1);
  };
  (add(arguments), ...);
  text << pattern;
  return text.str();
}

}  // namespace fmt
