// Telling the two kinds of file apart, and checking each line.
#include "engine/passages.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "support/error.h"
#include "support/files.h"
#include "support/text_file.h"

namespace tinyfuse {
namespace {

using nlohmann::json;

constexpr std::string_view kSpace = " \t\r\n";

bool is_named_json(const std::string& name) {
  std::string extension = Path(name).extension().string();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

// The first characters that are not white space.
std::string opening_of(std::string_view text) {
  std::string opening;
  for (size_t i = 0; i < text.size() && opening.size() < 3; ++i) {
    if (kSpace.find(text[i]) == std::string_view::npos) opening += text[i];
  }
  return opening;
}

json parse_line(std::string_view line) {
  std::set<std::string> keys;
  const auto refuse_duplicates = [&](int depth, json::parse_event_t event, const json& parsed) {
    if (depth == 1 && event == json::parse_event_t::key &&
        !keys.insert(parsed.get<std::string>()).second)
      fail("the key {} is there twice.", parsed.dump());
    return true;
  };
  try {
    return json::parse(line, refuse_duplicates);
  } catch (const json::exception& error) {
    std::string_view cause = error.what();
    const size_t column = cause.find("column");
    cause.remove_prefix(column == std::string_view::npos ? cause.find("] ") + 2 : column);
    fail("{}. Each line must be one JSON object, in UTF-8.", cause.substr(0, cause.find("; last")));
  }
}

// Null counts as absent, as it does in a table that was saved with both kinds of row.
std::optional<std::string> text_at(const json& object, const char* key) {
  if (!object.contains(key) || object[key].is_null()) return std::nullopt;
  if (!object[key].is_string())
    fail("\"{}\" must be a string, but its type is {}.", key, object[key].type_name());
  return object[key].get<std::string>();
}

Passage read_line(const std::string& place, std::string_view line) {
  const json object = parse_line(line);
  const char* expected = R"(an object with "text", or with "context" and "continuation")";
  if (!object.is_object())
    fail("a line must be {}, but its type is {}.", expected, object.type_name());
  const std::optional<std::string> text = text_at(object, "text");
  const std::optional<std::string> context = text_at(object, "context");
  const std::optional<std::string> continuation = text_at(object, "continuation");
  if (text && !context && !continuation) return {place, std::nullopt, *text};
  if (!text && context && continuation) return {place, context, *continuation};
  std::string keys;
  for (const auto& item : object.items()) {
    keys += (keys.empty() ? "" : ", ") + json(item.key()).dump();
    if (item.value().is_null()) keys += " (null)";
  }
  fail("a line must be {}{}, but this one has {:.200}.", expected, text ? " and no \"text\"" : "",
       keys.empty() ? "no keys" : keys);
}

std::string with_plain_line_ends(std::string_view text) {
  std::string plain;
  plain.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") plain += text[i];
  }
  return plain;
}

}  // namespace

Passages read_passages(const std::string& name, std::string_view bytes) {
  const std::string_view text = in_place(name, [&] { return checked_text(bytes); });
  const std::string opening = opening_of(text);
  if (opening == "[{\"")
    fail("{} is a JSON array. Give one object a line, as `jq -c '.[]'` prints them.", name);
  if (!is_named_json(name) && !opening.starts_with("{\"") && !opening.starts_with("{'"))
    return {false, {{name, std::nullopt, with_plain_line_ends(text)}}};
  Passages passages{true};
  for (size_t start = 0, number = 1; start < text.size(); ++number) {
    const size_t end = std::min(text.find('\n', start), text.size());
    const std::string_view line = text.substr(start, end - start);
    start = end + 1;
    if (line.find_first_not_of(kSpace) == std::string_view::npos) continue;
    const std::string place = fmt::format("{}: line {}", name, number);
    passages.all.push_back(in_place(place, [&] { return read_line(place, line); }));
  }
  return passages;
}

}  // namespace tinyfuse
