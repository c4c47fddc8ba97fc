// The partial file is opened at once, so that a bad name fails early, and emptied at the first
// write.
#include "cli/commands/result_stream.h"

#include <utility>

#include "cli/console.h"
#include "support/error.h"

namespace tinyfuse::cli {

ResultStream::ResultStream(const std::optional<std::string>& name) {
  namespace fs = std::filesystem;
  if (!name) return;
  std::error_code ignored;
  const fs::file_status earlier = fs::status(*name, ignored);
  if (fs::is_directory(earlier)) fail("{}: it is a folder. Name a file.", *name);
  if (!fs::is_other(earlier)) whole_ = fs::weakly_canonical(*name);
  file_.emplace(whole_.empty() ? Path(*name) : partial());
  if (fs::is_regular_file(earlier))
    fs::permissions(partial(), earlier.permissions() | fs::perms::owner_write, ignored);
  if (!whole_.empty())
    tell_if_interrupted("\ninterrupted: the output's name with .partial has the results so far.\n");
}

ResultStream::~ResultStream() {
  std::error_code ignored;
  if (!whole_.empty() && std::filesystem::file_size(partial(), ignored) == 0)
    std::filesystem::remove(partial(), ignored);
}

bool ResultStream::write(std::string_view bytes) {
  if (!file_) return print(bytes);
  if (!std::exchange(has_begun_, true) && !whole_.empty()) file_->truncate(0);
  file_->append(bytes);
  return true;
}

void ResultStream::rewrite_start(std::string_view bytes) {
  if (whole_.empty()) return;
  const OpenFile file = open_file(partial(), "r+be", "write");
  if (std::fwrite(bytes.data(), 1, bytes.size(), file.get()) != bytes.size() ||
      std::fflush(file.get()) != 0)
    fail_on(partial(), "write");
}

void ResultStream::close() {
  if (whole_.empty()) return;
  file_.value().sync();
  if (std::rename(partial().c_str(), whole_.c_str()) != 0) fail_on(whole_, "write");
}

}  // namespace tinyfuse::cli
