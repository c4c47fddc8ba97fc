// Files through POSIX calls, whose errno gives each message its cause.
#include "support/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <system_error>

#include "support/error.h"

namespace tinyfuse {
namespace {

[[noreturn]] void fail_on(const Path& path, std::string_view action) {
  const std::string cause = std::generic_category().message(errno);
  fail("{}: cannot {}: {}", path.string(), action, cause);
}

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) ::close(number);
  }
};

// A temporary neighbour of a path, removed unless it has been renamed away.
struct Neighbour {
  explicit Neighbour(const Path& of)
      : path(of.parent_path() / fmt::format(".tinyfuse-{}-{:08x}", ::getpid(), std::random_device()())) {}
  Neighbour(const Neighbour&) = delete;
  Neighbour& operator=(const Neighbour&) = delete;
  ~Neighbour() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
  Path path;
};

void write_all(const Descriptor& file, const Path& path, std::string_view bytes) {
  if (file.number < 0) fail_on(path, "write");
  while (!bytes.empty()) {
    const ssize_t count = ::write(file.number, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_on(path, "write");
    if (count > 0) bytes.remove_prefix(count);
  }
}

}  // namespace

std::string read_file(const Path& path) {
  const Descriptor file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  if (file.number < 0) fail_on(path, "open");
  std::string bytes;
  std::array<char, 65536> block{};
  while (const ssize_t count = ::read(file.number, block.data(), block.size())) {
    if (count < 0 && errno != EINTR) fail_on(path, "read");
    if (count > 0) bytes.append(block.data(), count);
  }
  return bytes;
}

void write_file(const Path& path, std::string_view bytes) {
  // A device or a pipe, such as /dev/null, is written to and never replaced.
  if (std::error_code ignored; std::filesystem::is_other(path, ignored)) {
    write_all({::open(path.c_str(), O_WRONLY | O_CLOEXEC)}, path, bytes);
    return;
  }
  const Neighbour partial(path);
  write_all({::open(partial.path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)}, path, bytes);
  if (::rename(partial.path.c_str(), path.c_str()) != 0) fail_on(path, "write");
}

void write_folder(const Path& path, const std::function<void(const Path&)>& fill) {
  Path target = std::filesystem::absolute(path).lexically_normal();
  if (!target.has_filename()) target = target.parent_path();
  std::error_code ignored;
  std::filesystem::create_directories(target.parent_path(), ignored);
  const Neighbour partial(target);
  if (::mkdir(partial.path.c_str(), 0777) != 0) fail_on(path, "create");
  fill(partial.path);
  if (::rename(partial.path.c_str(), target.c_str()) == 0) return;
  if (errno != ENOTEMPTY && errno != EEXIST) fail_on(path, "write");
  // Either way the old folder ends up as a neighbour, and is removed with it.
  if (::renameat2(AT_FDCWD, partial.path.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) return;
  const Neighbour old(target);
  if (::rename(target.c_str(), old.path.c_str()) != 0) fail_on(path, "replace");
  if (::rename(partial.path.c_str(), target.c_str()) != 0) {
    std::filesystem::rename(old.path, target, ignored);
    fail("{}: cannot replace the folder", path.string());
  }
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

MappedFile::MappedFile(const Path& path) {
  const Descriptor file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  struct stat status {};
  if (file.number < 0 || ::fstat(file.number, &status) != 0) fail_on(path, "open");
  if (!S_ISREG(status.st_mode)) fail("{}: cannot read: it is not a regular file", path.string());
  if (status.st_size == 0) return;
  void* mapping = ::mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (mapping == MAP_FAILED) fail_on(path, "read");
  data_ = static_cast<std::byte*>(mapping);
  size_ = status.st_size;
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

}  // namespace tinyfuse
