// Reads and writes files by POSIX calls, whose errno gives each message its cause. A write goes to
// a hidden neighbour first. If its process is killed, the next write to that folder removes it.
#include "support/io/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>
#include <system_error>
#include <utility>

#include "support/error.h"

namespace tinyfuse {
namespace {

namespace fs = std::filesystem;

std::atomic<int> writes_under_way = 0;
std::atomic<int> waiting_signal = 0;

void end_unless_writing(int number) {
  waiting_signal = number;
  if (writes_under_way > 0) return;
  std::signal(number, SIG_DFL);
  std::raise(number);
}

// Renaming onto a link would replace the link, and leave its target as it was.
Path through_links(const Path& path) {
  std::error_code error;
  Path target = fs::weakly_canonical(fs::absolute(path), error);
  if (error) fail("{}: cannot write: {}", path.string(), error.message());
  if (!target.has_filename()) target = target.parent_path();
  // "file/" and "absent/../file" have become "file" too, but a caller saw nothing there to lose.
  if (fs::exists(target, error) && ::access(path.c_str(), F_OK) != 0) fail_on(path, "write");
  return target;
}

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) ::close(number);
  }
};

constexpr std::string_view kNeighbour = ".tinyfuse-";

// Starts the names of the neighbours that this machine or container writes. The writer's process
// number comes next, and means nothing elsewhere.
std::string local_prefix() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::error_code ignored;
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  const std::string place =
      host.data() + boot + fs::read_symlink("/proc/self/ns/pid", ignored).string();
  return fmt::format("{}{:020}-", kNeighbour, std::hash<std::string>()(place));
}

// A user's own file, such as .tinyfuse-2024-01-15, is none.
bool is_neighbour(const std::string& name) {
  return name.starts_with(kNeighbour) && std::ranges::count(name, '-') == 3 &&
         name.find('-', kNeighbour.size()) == kNeighbour.size() + 20 &&
         name.find_first_not_of("0123456789-", kNeighbour.size()) == std::string::npos;
}

// Its writer is gone or, where that cannot be known, has not touched it for a day.
bool is_abandoned(const Path& neighbour) {
  const std::string name = neighbour.filename();
  const std::string prefix = local_prefix();
  if (name.starts_with(prefix))
    return ::kill(std::atoi(&name[prefix.size()]), 0) != 0 && errno == ESRCH;
  std::error_code error;
  const fs::file_time_type written = fs::last_write_time(neighbour, error);
  return !error && written < fs::file_time_type::clock::now() - std::chrono::hours(24);
}

// Removes what writers that were killed have left in the folder.
void sweep(const Path& folder) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    std::error_code ignored;
    if (is_neighbour(entry->path().filename()) && is_abandoned(entry->path()))
      fs::remove_all(entry->path(), ignored);
  }
}

// A temporary neighbour of a path, removed unless it has been renamed away.
struct Neighbour {
  explicit Neighbour(const Path& of)
      : path(of.parent_path() /
             fmt::format("{}{}-{}", local_prefix(), ::getpid(), std::random_device()())) {
    sweep(of.parent_path());
    ++writes_under_way;
  }
  Neighbour(const Neighbour&) = delete;
  Neighbour& operator=(const Neighbour&) = delete;
  ~Neighbour() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
    if (--writes_under_way == 0 && waiting_signal != 0) std::raise(waiting_signal);
  }
  Path path;
};

Descriptor create(const Path& path) {
  return {::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)};
}

void write_all(Descriptor file, const Path& path, std::string_view bytes) {
  if (file.number < 0) fail_on(path, "write");
  while (!bytes.empty()) {
    const ssize_t count = ::write(file.number, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_on(path, "write");
    if (count > 0) bytes.remove_prefix(count);
  }
  // A network file system may report a full disk only now.
  if (::close(std::exchange(file.number, -1)) != 0) fail_on(path, "write");
}

}  // namespace

void fail_on(const Path& path, std::string_view action) {
  const int number = errno;
  std::error_code not_a_link;
  const Path target = fs::read_symlink(path, not_a_link);
  fail("{}: cannot {}: {}", path.string(), action,
       number == ENOENT && !not_a_link
           ? fmt::format("it is a link to {}, which is missing", target.string())
           : std::generic_category().message(number));
}

bool is_present(const Path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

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
  if (std::error_code ignored; fs::is_other(path, ignored)) {
    write_all({::open(path.c_str(), O_WRONLY | O_CLOEXEC)}, path, bytes);
    return;
  }
  const Path target = through_links(path);
  const Neighbour partial(target);
  write_all(create(partial.path), path, bytes);
  if (::rename(partial.path.c_str(), target.c_str()) != 0) fail_on(path, "write");
}

void write_folder(const Path& path, const std::map<std::string, std::string>& files) {
  const Path target = through_links(path);
  // A read-only folder could be moved aside, but then never be removed.
  if (::access(target.c_str(), W_OK) != 0 && errno != ENOENT) fail_on(path, "replace");
  std::error_code ignored;
  fs::create_directories(target.parent_path(), ignored);
  const Neighbour partial(target);
  if (::mkdir(partial.path.c_str(), 0777) != 0) fail_on(path, "create");
  for (const auto& [name, bytes] : files) {
    // Only what lies below it is made, so that a neighbour that has been swept is an error.
    Path folder = partial.path;
    for (const Path& part : Path(name).parent_path()) fs::create_directory(folder /= part, ignored);
    write_all(create(partial.path / name), path / name, bytes);
  }
  if (::rename(partial.path.c_str(), target.c_str()) == 0) return;
  if (errno != ENOTEMPTY && errno != EEXIST) fail_on(path, "write");
  // The old folder becomes the neighbour, and is removed as that.
  if (::renameat2(AT_FDCWD, partial.path.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0)
    return;
  // NFS cannot swap the two. A kill between these steps leaves the old one where no sweep takes it.
  const Path old = fmt::format("{}.old-{}", target.string(), std::random_device()());
  if (::rename(target.c_str(), old.c_str()) != 0) fail_on(path, "replace");
  if (::rename(partial.path.c_str(), target.c_str()) != 0) {
    fs::rename(old, target, ignored);
    fail("{}: cannot replace the folder", path.string());
  }
  fs::remove_all(old, ignored);
}

void finish_writes_before_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // One that is ignored already, as under nohup, stays so.
    if (std::signal(number, end_unless_writing) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace tinyfuse
