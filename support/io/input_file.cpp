// Reads with pread, and then checks by the file's status that nothing wrote to it before that.
#include "support/io/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "support/error.h"

namespace tinyfuse {
namespace {

constexpr size_t kBlockBytes = size_t{1} << 20;

std::optional<FileStatus> if_regular(const struct stat& status) {
  if (!S_ISREG(status.st_mode)) return std::nullopt;
  const auto nanoseconds = [](const timespec& time) {
    return static_cast<int64_t>(time.tv_sec * uint64_t{1'000'000'000} + time.tv_nsec);
  };
  return FileStatus{.device = status.st_dev,
                    .inode = status.st_ino,
                    .links = status.st_nlink,
                    .size = status.st_size,
                    .modified = nanoseconds(status.st_mtim),
                    .changed = nanoseconds(status.st_ctim)};
}

}  // namespace

std::optional<FileStatus> status_of_file(int descriptor) {
  struct stat status {};
  return ::fstat(descriptor, &status) == 0 ? if_regular(status) : std::nullopt;
}

std::optional<FileStatus> status_of_file(const Path& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 ? if_regular(status) : std::nullopt;
}

InputFile::InputFile(Path path)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) fail_on(path_, "open");
  const std::optional<FileStatus> status = status_of_file(descriptor_);
  if (!status) {
    ::close(descriptor_);
    fail("{}: cannot read: it is not a regular file", path_.string());
  }
  opened_ = *status;
}

InputFile::~InputFile() { ::close(descriptor_); }

// `cp -p` may put the old mtime back, so ctime counts too, unless a new or lost link explains it.
bool InputFile::has_changed() const {
  const std::optional<FileStatus> now = status_of_file(descriptor_);
  return !now || now->is_written_since(opened_) ||
         (now->changed != opened_.changed && now->links == opened_.links);
}

void InputFile::read(size_t offset, std::span<std::byte> to) const {
  size_t done = 0;
  while (done < to.size()) {
    const ssize_t count =
        ::pread(descriptor_, &to[done], to.size() - done, static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) fail_on(path_, "read");
    if (count > 0) done += count;
  }
  if (done < to.size() || has_changed()) {
    fail("{}: the file has changed since it was opened. Load it again once it is whole.",
         path_.string());
  }
}

std::string InputFile::read(size_t offset, size_t count) const {
  std::string bytes(count, '\0');
  read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void InputFile::for_each_block(size_t offset, size_t count,
                               const std::function<void(std::string_view)>& visit) const {
  std::string block;
  for (size_t done = 0; done < count; done += block.size()) {
    block.resize(std::min(kBlockBytes, count - done));
    read(offset + done, std::as_writable_bytes(std::span(block)));
    visit(block);
  }
}

}  // namespace tinyfuse
