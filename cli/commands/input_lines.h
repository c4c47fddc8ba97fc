// Reads a file that has a text or a JSON object on each line, and skips the blank ones.
#pragma once

#include "support/io/line_files.h"
#include "support/json.h"

namespace tinyfuse {

class InputLines {
 public:
  // Throws an Error if it is empty, or not text.
  explicit InputLines(const Path& path);

  const std::string& name() const { return lines_.name(); }
  bool is_json() const { return is_json_; }
  std::optional<Line> next();
  void rewind() { lines_.rewind(); }
  bool has_changed() const { return lines_.has_changed(); }

  // The line's text: all of it, or what its object has under `key`. That object goes to `object`.
  // Throws an Error that says why the line is bad.
  std::string read(Line line, const char* key, Json& object);
  // What may be a mistake in the lines so far, though it makes none of them bad; or nothing.
  std::optional<std::string> note() const;

 private:
  LineReader lines_;
  bool is_json_ = false;
  std::optional<int64_t> json_in_plain_text_;  // the first such line
};

// An object's "id" as JSON, or else nothing. Throws an Error if it cannot be copied exactly.
std::string id_of(const Json& object);

}  // namespace tinyfuse
