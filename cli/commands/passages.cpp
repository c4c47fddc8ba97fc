// Reads and checks each line of a file to score.
#include "cli/commands/passages.h"

#include <algorithm>

#include "cli/commands/json_lines.h"
#include "support/error.h"
#include "support/io/text_file.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace {

constexpr size_t kLargestFile = size_t{1} << 30;

Passage read_line(const std::string& place, std::string_view line) {
  require_utf8(line);
  const Json object = parse_line(line);
  const char* expected = R"(an object with "text", or with "context" and "continuation")";
  if (!object.get_if<Json::Object>())
    fail("a line must be {}, but its type is {}.", expected, object.kind());
  const std::optional<std::string> text = text_at(object, "text");
  const std::optional<std::string> context = text_at(object, "context");
  const std::optional<std::string> continuation = text_at(object, "continuation");
  if (text && !context && !continuation) return {place, std::nullopt, *text};
  if (!text && context && continuation) return {place, context, *continuation};
  fail("a line must be {}{}, but this one has {}.", expected, text ? " and no \"text\"" : "",
       list_keys(object));
}

// With LF for CRLF and CR, and none at the end, since those depend on how the file was saved.
std::string with_plain_line_ends(std::string_view text) {
  text = text.substr(0, text.find_last_not_of("\r\n") + 1);
  std::string plain;
  plain.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") plain += text[i] == '\r' ? '\n' : text[i];
  }
  return plain;
}

}  // namespace

Passages read_passages(const std::string& file) {
  const std::string name = file == "-" ? "stdin" : file;
  std::string text =
      file == "-" ? read_text_file(stdin, name, kLargestFile) : read_text_file(file, kLargestFile);
  text = with_plain_line_ends(with_error_context(name, [&] { return checked_text(text); }));
  if (!is_json_lines(name, text)) return {false, {{name, std::nullopt, std::move(text)}}};
  Passages passages{true};
  for (size_t start = 0, number = 1; start < text.size(); ++number) {
    const size_t end = std::min(text.find('\n', start), text.size());
    const std::string_view line = std::string_view(text).substr(start, end - start);
    start = end + 1;
    if (is_blank(line)) continue;
    const std::string place = fmt::format("{}: line {}", name, number);
    passages.all.push_back(with_error_context(place, [&] { return read_line(place, line); }));
  }
  return passages;
}

}  // namespace tinyfuse
