// Telling the two kinds of file apart, and parsing a line.
#include "cli/commands/json_lines.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>

#include "support/error.h"
#include "support/io/files.h"

namespace tinyfuse {
namespace {

using nlohmann::json;

constexpr int kDeepest = 64;
constexpr std::string_view kSpace = " \t\r\n";

std::string lower_case_extension(const std::string& name) {
  std::string extension = Path(name).extension().string();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return extension;
}

// The first characters that are not white space.
std::string opening_of(std::string_view text) {
  std::string opening;
  for (size_t i = 0; i < text.size() && opening.size() < 3; ++i) {
    if (kSpace.find(text[i]) == std::string_view::npos) opening += text[i];
  }
  return opening;
}

}  // namespace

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

json parse_line(std::string_view line) {
  std::set<std::string> keys;
  const auto check = [&](int depth, json::parse_event_t event, const json& parsed) {
    if (depth > kDeepest) fail("nesting is deeper than the limit of {} levels.", kDeepest);
    if (depth == 1 && event == json::parse_event_t::key &&
        !keys.insert(parsed.get<std::string>()).second)
      fail("the key {} is there twice.", parsed.dump());
    return false;
  };
  try {
    // The check keeps nothing, since the library builds a list in quadratic time under a callback.
    std::ignore = json::parse(line, check);
    return json::parse(line);
  } catch (const json::exception& error) {
    std::string_view cause = error.what();
    const size_t column = cause.find("column");
    cause.remove_prefix(column == std::string_view::npos ? cause.find("] ") + 2 : column);
    fail("{}. Each line must be one JSON object, in UTF-8.", cause.substr(0, cause.find("; last")));
  }
}

const json* value_at(const json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

std::optional<std::string> text_at(const json& object, const char* key) {
  const json* value = value_at(object, key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string())
    fail("\"{}\" must be a string, but its type is {}.", key, value->type_name());
  return value->get<std::string>();
}

std::string list_keys(const json& object) {
  std::string keys;
  for (const auto& item : object.items()) {
    keys += (keys.empty() ? "" : ", ") + json(item.key()).dump();
    if (item.value().is_null()) keys += " (null)";
  }
  return keys.empty() ? "no keys" : fmt::format("{:.200}", keys);
}

}  // namespace tinyfuse
