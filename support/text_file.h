// What every reader of a text file checks before it parses one.
#pragma once

#include <string_view>

namespace tinyfuse {

std::string_view without_byte_order_mark(std::string_view bytes);

// Throws an Error for the small file that stands in for a large one in a Git clone.
void refuse_lfs_pointer(std::string_view bytes);

// The text without its byte-order mark. Throws an Error if it is blank, UTF-16 or an LFS pointer.
std::string_view checked_text(std::string_view bytes);

}  // namespace tinyfuse
