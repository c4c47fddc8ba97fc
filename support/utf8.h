// Finds where characters begin in UTF-8, without decoding them.
#pragma once

#include <algorithm>
#include <string_view>

namespace tinyfuse {

constexpr bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

constexpr size_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, starts_character);
}

}  // namespace tinyfuse
