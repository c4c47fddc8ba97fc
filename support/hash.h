// Content hashes, for cache keys and for noticing damage.
#pragma once

#include <string>
#include <string_view>

namespace tinyfuse {

// The 128-bit XXH3 hash, as 32 hexadecimal digits.
std::string hash_hex(std::string_view bytes);

}  // namespace tinyfuse
