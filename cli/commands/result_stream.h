// Writes results to stdout, or to NAME.partial, which takes the place of NAME once it is whole.
#pragma once

#include <optional>
#include <string>

#include "support/io/line_files.h"

namespace tinyfuse::cli {

class ResultStream {
 public:
  explicit ResultStream(const std::optional<std::string>& name);
  ResultStream(const ResultStream&) = delete;
  ResultStream& operator=(const ResultStream&) = delete;
  ~ResultStream();

  bool write(std::string_view bytes);          // false if the reader has gone
  void rewrite_start(std::string_view bytes);  // unless it is a pipe or a device
  void close();

 private:
  Path partial() const { return whole_.string() + ".partial"; }

  Path whole_;  // empty for a pipe or a device
  std::optional<LineWriter> file_;
  bool has_begun_ = false;
};

}  // namespace tinyfuse::cli
