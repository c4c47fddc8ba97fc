// Reads or writes files a line at a time, in memory that does not grow with them.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "support/io/input_file.h"

namespace tinyfuse {

using OpenFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

OpenFile open_file(const Path& path, const char* mode, std::string_view action);
std::string read_block(std::FILE* file, const std::string& name);  // 64 KiB, or what is left

struct Line {
  static constexpr size_t kLongest = size_t{64} << 20;

  std::string text;    // without its ending, which is LF, CRLF or CR
  int64_t number = 0;  // from 1
  int64_t start = 0;   // in bytes
  bool is_ended = false;
  bool is_too_long = false;  // the text then has only the first kLongest bytes
};

class LineReader {
 public:
  // "-" is stdin. That or a pipe is first copied to a temporary file, so that it can be reread.
  // Before that, `check` sees the first block, and may throw to spare reading an endless file.
  explicit LineReader(const Path& path, const std::function<void(std::string_view)>& check = {});

  const std::string& name() const { return name_; }
  std::optional<Line> next();
  void rewind();
  // Whether it has been written to since it was opened, or another file has taken its name.
  bool has_changed() const;

 private:
  std::string name_;
  Path path_;  // empty for stdin or a pipe
  OpenFile file_;
  std::optional<FileStatus> opened_;
  int64_t origin_ = 0;
  int64_t offset_ = 0;
  int64_t lines_ = 0;
};

// Adds to the end of a file, which it creates if need be and locks against another of its kind.
// Each call throws an Error if the file has been removed, replaced or resized by someone else.
class LineWriter {
 public:
  explicit LineWriter(const Path& path);

  void truncate(int64_t bytes);
  // When it returns, the lines outlast this process.
  void append(std::string_view lines);
  void sync();  // and then this machine

 private:
  void check_untouched() const;

  Path path_;
  OpenFile file_;
  std::optional<FileStatus> expected_;  // none for a device or a pipe
};

}  // namespace tinyfuse
