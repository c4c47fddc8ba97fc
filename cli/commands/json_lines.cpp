// Tells JSON Lines from plain text, and parses a line.
#include "cli/commands/json_lines.h"

#include <algorithm>

#include "support/error.h"
#include "support/io/files.h"

namespace tinyfuse {
namespace {

constexpr std::string_view kSpace = " \t\r\n";

// The first characters that are not white space.
std::string opening_of(std::string_view text) {
  std::string opening;
  for (size_t i = 0; i < text.size() && opening.size() < 3; ++i) {
    if (kSpace.find(text[i]) == std::string_view::npos) opening += text[i];
  }
  return opening;
}

}  // namespace

std::string lower_case_extension(const std::string& name) {
  std::string extension = Path(name).extension().string();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return extension;
}

bool is_json_lines(const std::string& name, std::string_view start) {
  const std::string opening = opening_of(start);
  if (opening == "[{\"" || (opening.starts_with('[') && Path(name).extension() == ".json"))
    fail("{} is a JSON array. Give one object a line, as `jq -c '.[]'` prints them.", name);
  if (opening.starts_with("{\"") || opening.starts_with("{'")) return true;
  const std::string extension = lower_case_extension(name);
  if (extension == ".csv" || extension == ".tsv") {
    fail(
        "{} is a table, whose header, quotes and other columns would be taken for text. Save it as "
        "JSON Lines, as pandas' to_json(orient=\"records\", lines=True) does. If it is plain text, "
        "name it .txt.",
        name);
  }
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

bool is_blank(std::string_view line) {
  return line.find_first_not_of(kSpace) == std::string_view::npos;
}

Json parse_line(std::string_view line) {
  try {
    return parse_json(line, {.comments = false, .unique_depth = 1, .is_one_line = true});
  } catch (const Error& error) {
    fail("{} Each line must be one JSON object, in UTF-8.", error.what());
  }
}

const Json* value_at(const Json& object, const char* key) {
  return object[key].is_null() ? nullptr : &object[key];
}

std::optional<std::string> text_at(const Json& object, const char* key) {
  const Json* value = value_at(object, key);
  if (value == nullptr) return std::nullopt;
  if (!value->get_if<std::string>())
    fail("\"{}\" must be a string, but its type is {}.", key, value->kind());
  return value->text(key);
}

std::string describe_value(const Json& value) {
  const bool is_structured = value.get_if<Json::List>() || value.get_if<Json::Object>();
  return is_structured ? fmt::format("an {}", value.kind()) : fmt::format("{:.40}", to_line(value));
}

std::string list_keys(const Json& object) {
  std::string keys;
  for (const auto& [key, value] : object.object("a line"))
    keys += (keys.empty() ? "" : ", ") + in_quotes(key) + (value.is_null() ? " (null)" : "");
  return keys.empty() ? "no keys" : fmt::format("{:.200}", keys);
}

}  // namespace tinyfuse
