// Tells the usual ways in which a text file arrives unreadable.
#include "support/text_file.h"

#include "support/error.h"

namespace tinyfuse {

std::string_view without_byte_order_mark(std::string_view bytes) {
  return bytes.starts_with("\xEF\xBB\xBF") ? bytes.substr(3) : bytes;
}

void refuse_lfs_pointer(std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs")) {
    fail("this is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.");
  }
}

std::string_view checked_text(std::string_view bytes) {
  const std::string_view text = without_byte_order_mark(bytes);
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) fail("the file is empty.");
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    fail("the file is UTF-16. Save it as UTF-8.");
  if (text.starts_with("\x1F\x8B")) fail("the file is compressed. Unpack it with gzip.");
  if (text.find('\0') != std::string_view::npos) {
    fail("the file holds NUL bytes, so it is UTF-16 or not text. Save it as UTF-8.");
  }
  refuse_lfs_pointer(text);
  return text;
}

}  // namespace tinyfuse
