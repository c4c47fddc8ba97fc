// Reads and appends lines through the C library's buffered files.
#include "support/io/line_files.h"

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include "support/error.h"

namespace tinyfuse {
namespace {

std::optional<FileStatus> status_of(const OpenFile& file) {
  return status_of_file(::fileno(file.get()));
}

// Of `block`, and then of the rest of the file.
OpenFile temporary_copy(std::string block, const OpenFile& file, const std::string& name) {
  constexpr std::string_view kCopying = "copy it to a temporary file";
  OpenFile copy(std::tmpfile(), std::fclose);
  if (!copy) fail_on(name, kCopying);
  for (; !block.empty(); block = read_block(file.get(), name)) {
    if (std::fwrite(block.data(), block.size(), 1, copy.get()) != 1) fail_on(name, kCopying);
  }
  if (std::fflush(copy.get()) != 0) fail_on(name, kCopying);
  return copy;
}

}  // namespace

OpenFile open_file(const Path& path, const char* mode, std::string_view action) {
  OpenFile file(std::fopen(path.c_str(), mode), std::fclose);
  if (!file) fail_on(path, action);
  return file;
}

std::string read_block(std::FILE* file, const std::string& name) {
  // A terminal would be read again after its end.
  std::string block(std::feof(file) != 0 ? 0 : 65536, '\0');
  block.resize(std::fread(block.data(), 1, block.size(), file));
  if (std::ferror(file) != 0) fail_on(name, "read");
  return block;
}

LineReader::LineReader(const Path& path, const std::function<void(std::string_view)>& check)
    : name_(path == "-" ? "stdin" : path.string()),
      file_(path == "-" ? OpenFile(stdin, [](std::FILE*) { return 0; })
                        : open_file(path, "rbe", "open")),
      opened_(status_of(file_)),
      origin_(opened_ ? ::ftello(file_.get()) : 0) {
  const std::string first = read_block(file_.get(), name_);
  if (check) with_error_context(name_, [&] { check(first); });
  if (!opened_) file_ = temporary_copy(first, file_, name_);
  if (opened_ && path != "-") path_ = path;
  rewind();
}

std::optional<Line> LineReader::next() {
  std::FILE* file = file_.get();
  const auto take = [&] {
    const int byte = ::getc_unlocked(file);
    if (byte != EOF) ++offset_;
    return byte;
  };
  Line line{.number = ++lines_, .start = offset_};
  int byte = take();
  for (; byte != EOF && byte != '\n' && byte != '\r'; byte = take()) {
    line.is_too_long = line.text.size() == Line::kLongest;
    if (!line.is_too_long) line.text += static_cast<char>(byte);
  }
  line.is_ended = byte != EOF;
  if (byte == '\r' && (byte = take()) != '\n' && byte != EOF) {
    std::ungetc(byte, file);
    --offset_;
  }
  if (std::ferror(file) != 0) fail_on(name_, "read");
  if (offset_ == line.start) return std::nullopt;
  return line;
}

void LineReader::rewind() {
  if (::fseeko(file_.get(), origin_, SEEK_SET) != 0) fail_on(name_, "read");
  offset_ = lines_ = 0;
}

// A file that was only removed or moved away can still be read to its end.
bool LineReader::has_changed() const {
  if (!opened_) return false;
  const std::optional<FileStatus> now = status_of(file_);
  const std::optional<FileStatus> named = status_of_file(path_);
  return !now || now->is_written_since(*opened_) || (named && !named->is_same_file(*now));
}

LineWriter::LineWriter(const Path& path) : path_(path), file_(open_file(path, "abe", "write")) {
  std::setbuf(file_.get(), nullptr);
  // A file system with no locks is no reason to refuse.
  if (status_of(file_) && ::flock(::fileno(file_.get()), LOCK_EX | LOCK_NB) != 0 &&
      errno == EWOULDBLOCK)
    fail("{}: another process is writing it. Wait for that, or name another file.", path.string());
  expected_ = status_of(file_);
}

void LineWriter::check_untouched() const {
  if (!expected_) return;
  const std::optional<FileStatus> named = status_of_file(path_);
  const std::optional<FileStatus> open = status_of(file_);
  const bool is_same = named && open && named->is_same_file(*open);
  if (is_same && open->size == expected_->size) return;
  fail("{}: the file was {} during the run, so it may lack results. Run again with [[resume]].",
       path_.string(),
       !named    ? "removed or moved"
       : is_same ? "truncated or written to"
                 : "replaced");
}

void LineWriter::truncate(int64_t bytes) {
  check_untouched();
  if (::ftruncate(::fileno(file_.get()), bytes) != 0) fail_on(path_, "write");
  if (expected_) expected_->size = bytes;
}

void LineWriter::append(std::string_view lines) {
  check_untouched();
  if (std::fwrite(lines.data(), 1, lines.size(), file_.get()) != lines.size())
    fail_on(path_, "write");
  if (expected_) expected_->size += std::ssize(lines);
}

void LineWriter::sync() {
  if (expected_ && ::fdatasync(::fileno(file_.get())) != 0) fail_on(path_, "write");
  check_untouched();
}

}  // namespace tinyfuse
