// Reads a binary file that another process may overwrite, truncate or replace meanwhile.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "support/io/files.h"

namespace tinyfuse {

// What the file system says of a regular file.
struct FileStatus {
  uint64_t device = 0;
  uint64_t inode = 0;
  uint64_t links = 0;
  int64_t size = 0;
  int64_t modified = 0;  // mtime, in nanoseconds
  int64_t changed = 0;   // ctime, which no program can set back

  bool is_same_file(const FileStatus& other) const {
    return device == other.device && inode == other.inode;
  }
  bool is_written_since(const FileStatus& earlier) const {
    return size != earlier.size || modified != earlier.modified;
  }
};

// These give nothing unless it is a regular file.
std::optional<FileStatus> status_of_file(int descriptor);
std::optional<FileStatus> status_of_file(const Path& path);

// Every read gives the bytes that the file had when it was opened, or throws an Error. It copies
// them, since a mapping would follow later writes, and raise SIGBUS once the file is truncated.
// Removing the file, or renaming another onto it, changes nothing. Threads may share one.
class InputFile {
 public:
  explicit InputFile(Path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const Path& path() const { return path_; }
  size_t size() const { return opened_.size; }

  // The range must lie within size().
  void read(size_t offset, std::span<std::byte> to) const;
  std::string read(size_t offset, size_t count) const;
  // In order. Each block but the last is a multiple of 8 bytes.
  void for_each_block(size_t offset, size_t count,
                      const std::function<void(std::string_view)>& visit) const;

 private:
  bool has_changed() const;

  Path path_;
  int descriptor_;
  FileStatus opened_;
};

}  // namespace tinyfuse
