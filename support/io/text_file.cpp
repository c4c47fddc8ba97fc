// Reads a text file, and diagnoses the usual ways in which one arrives unreadable.
#include "support/io/text_file.h"

#include <algorithm>

#include "support/error.h"
#include "support/io/line_files.h"

namespace tinyfuse {
namespace {

constexpr const char* kInPlaceOfGguf =
    "which tinyfuse does not read. A model is a folder or a hub repository with safetensors "
    "weights and a config.json, such as the one that the GGUF file was made from.";

// The first block goes before `known_size`, so that a large binary file is named for what it is.
std::string read_text(std::FILE* file, const std::string& name, size_t known_size, size_t most) {
  std::string bytes;
  for (std::string block; !(block = read_block(file, name)).empty();) {
    with_error_context(name, [&] {
      refuse_gguf(bytes.empty() ? block : "");
      check_file_size(std::max(known_size, bytes.size() + block.size()), most);
      bytes += block;
      if (block.find('\0') != std::string::npos) checked_text(bytes);  // fails, and says why
    });
  }
  return bytes;
}

}  // namespace

std::string read_text_file(const Path& path, size_t most) {
  const OpenFile file = open_file(path, "rbe", "open");
  const std::optional<FileStatus> status = status_of_file(path);
  return read_text(file.get(), path, status ? status->size : 0, most);
}

std::string read_text_file(std::FILE* file, const std::string& name, size_t most) {
  return read_text(file, name, 0, most);
}

void check_file_size(size_t bytes, size_t most) {
  if (bytes > most) fail("the file is over the limit of {} MiB. Is it the right one?", most >> 20);
}

std::string_view without_byte_order_mark(std::string_view bytes) {
  return bytes.starts_with("\xEF\xBB\xBF") ? bytes.substr(3) : bytes;
}

void refuse_lfs_pointer(std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs")) {
    fail("this is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.");
  }
}

// A small version number follows the letters, which a text that starts with them lacks.
void refuse_gguf(std::string_view bytes) {
  if (bytes.starts_with("GGUF") && bytes.substr(0, 8).find('\0') != std::string_view::npos)
    fail("it is a GGUF file, {}", kInPlaceOfGguf);
}

void refuse_gguf_in(const Path& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (entry.path().extension() == ".gguf")
      fail("{}: its weights are a GGUF file, {}", folder.string(), kInPlaceOfGguf);
  }
}

std::string_view checked_text(std::string_view bytes) {
  using std::operator""sv;
  const std::string_view text = without_byte_order_mark(bytes);
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) fail("the file is empty.");
  if (text.starts_with("\xFF\xFE\0\0"sv)) fail("the file is UTF-32. Save it as UTF-8.");
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    fail("the file is UTF-16. Save it as UTF-8.");
  if (text.starts_with("\x1F\x8B")) fail("the file is compressed. Unpack it with gzip.");
  if (text.starts_with("PK\3\4"))
    fail("the file is a ZIP archive, as an .xlsx or a PyTorch file is, and not text.");
  if (text.starts_with("PAR1\x15"))
    fail("the file is Parquet, and not text. Save it as JSON Lines.");
  refuse_gguf(text);
  if (text.find('\0') != std::string_view::npos) {
    fail("the file holds NUL bytes, so it is UTF-16 or not text. Save it as UTF-8.");
  }
  refuse_lfs_pointer(text);
  return text;
}

}  // namespace tinyfuse
