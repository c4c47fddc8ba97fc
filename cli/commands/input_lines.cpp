// Tells from a file's first lines whether it is JSON Lines, and checks each line by itself.
#include "cli/commands/input_lines.h"

#include <cmath>

#include "cli/commands/json_lines.h"
#include "support/error.h"
#include "support/io/text_file.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace {

// A NUL in a later line makes only that line bad.
void check_first_line(std::string_view start) {
  const std::string_view line = start.substr(0, start.find_first_of("\r\n"));
  if (!is_blank(without_byte_order_mark(line))) checked_text(line);
}

}  // namespace

InputLines::InputLines(const Path& path) : lines_(path, check_first_line) {
  std::string start = next().value_or(Line()).text;
  with_error_context(name(), [&] { checked_text(start); });
  // A JSON array may put its bracket and its first brace on lines of their own.
  for (int more = 0; more < 2; ++more) start += next().value_or(Line()).text;
  is_json_ = is_json_lines(name(), start);
  rewind();
}

// Files that were joined may each have brought a byte-order mark.
std::optional<Line> InputLines::next() {
  while (std::optional<Line> line = lines_.next()) {
    line->text.erase(0, line->text.size() - without_byte_order_mark(line->text).size());
    if (!is_blank(line->text)) return line;
  }
  return std::nullopt;
}

std::string InputLines::read(Line line, const char* key, Json& object) {
  if (line.is_too_long) fail("the line is longer than {} MiB.", Line::kLongest >> 20);
  require_utf8(line.text);
  if (line.text.find('\0') != std::string::npos) fail("the line holds a NUL byte.");
  if (!is_json_) {
    if (!json_in_plain_text_ && line.text.starts_with("{\"")) json_in_plain_text_ = line.number;
    return std::move(line.text);
  }
  object = parse_line(line.text);
  if (!object.get_if<Json::Object>())
    fail("a line must be an object with \"{}\", but its type is {}.", key, object.kind());
  std::optional<std::string> text = text_at(object, key);
  if (!text)
    fail("a line must be an object with \"{}\", but this one has {}.", key, list_keys(object));
  return std::move(*text);
}

std::optional<std::string> InputLines::note() const {
  if (!json_in_plain_text_) return std::nullopt;
  return fmt::format(
      "{}: line {} looks like JSON, but the first does not, so every line is plain text.", name(),
      *json_in_plain_text_);
}

std::string id_of(const Json& object) {
  const Json* id = value_at(object, "id");
  if (id == nullptr) return "";
  if (!id->get_if<std::string>() && !id->number())
    fail("\"id\" is {}, but must be a string or a number.", describe_value(*id));
  if (id->get_if<double>() && std::abs(*id->get_if<double>()) >= kLeastInexact)
    fail("\"id\" is too large a number to copy exactly. Give it as a string.");
  return to_line(*id);
}

}  // namespace tinyfuse
