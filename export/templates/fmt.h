// Stands in for the fmt library, which the runtime uses only for its messages. Each pair of braces
// takes the next argument, and what is between them is ignored.
#pragma once

#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace fmt {

using string_view = std::string_view;

template <class...>
struct Pattern {
  using Text = std::string_view;
};
template <class... Arguments>
using format_string = typename Pattern<Arguments...>::Text;

template <class... Arguments>
std::vector<std::string> make_format_args(const Arguments&... arguments) {
  return {(std::ostringstream() << arguments).str()...};
}

inline std::string vformat(std::string_view pattern, const std::vector<std::string>& arguments) {
  std::string text;
  for (const std::string& argument : arguments) {
    text.append(pattern.substr(0, pattern.find('{'))).append(argument);
    pattern.remove_prefix(pattern.find('}') + 1);
  }
  return text.append(pattern);
}

template <class... Arguments>
std::string format(std::string_view pattern, const Arguments&... arguments) {
  return vformat(pattern, make_format_args(arguments...));
}

template <class Range>
std::string join(const Range& items, std::string_view separator) {
  std::string text;
  for (const auto& item : items) text += format("{}{}", text.empty() ? "" : separator, item);
  return text;
}

}  // namespace fmt
