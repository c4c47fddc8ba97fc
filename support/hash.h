// Hashes content, for cache keys and for noticing damage.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tinyfuse {

class InputFile;

// The 128-bit XXH3 hash, as 32 hexadecimal digits.
std::string hash_hex(std::string_view bytes);
// The same of part of a file, which is read a block at a time.
std::string hash_hex(const InputFile& file, size_t offset, size_t count);

// The 64-bit XXH3 hash.
uint64_t hash_of(std::string_view bytes, uint64_t seed = 0);

}  // namespace tinyfuse
