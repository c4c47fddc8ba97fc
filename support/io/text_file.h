// Reads a text file whole, and makes the checks that every parser needs first.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>

#include "support/io/files.h"

namespace tinyfuse {

inline constexpr size_t kLargestJsonFile = size_t{64} << 20;

// The bytes of a file as they are. Stops with an Error that names it as soon as it proves larger
// than `most` or holds a NUL, so that an endless or a binary one takes little time and memory.
std::string read_text_file(const Path& path, size_t most = kLargestJsonFile);
std::string read_text_file(std::FILE* file, const std::string& name, size_t most);

void check_file_size(size_t bytes, size_t most);

std::string_view without_byte_order_mark(std::string_view bytes);

// Throws an Error for the small file that stands in for a large one in a Git clone.
void refuse_lfs_pointer(std::string_view bytes);

// These throw an Error for a file that starts as GGUF does, and for a folder that holds one.
void refuse_gguf(std::string_view bytes);
void refuse_gguf_in(const Path& folder);

// The text without its byte-order mark. Throws an Error if it is blank, UTF-16 or not text.
std::string_view checked_text(std::string_view bytes);

}  // namespace tinyfuse
