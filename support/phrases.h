// Builds the phrases that messages are made of.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tinyfuse {

using Names = std::vector<std::string>;

// As JSON spells a string, whatever bytes it holds.
std::string in_quotes(std::string_view text);
std::string list_in_quotes(const Names& names);

template <class Map>
Names keys_of(const Map& map) {
  Names keys;
  keys.reserve(map.size());
  for (const auto& [key, value] : map) keys.push_back(key);
  return keys;
}

// "1 kernel", or "2 kernels".
std::string counted(int64_t count, std::string_view noun);

// A sentence to end an error with: the known name nearest to `name`, or else some known names.
std::string suggest(std::string_view name, const Names& known);

}  // namespace tinyfuse
