// Builds the Json tree from nlohmann's parser, prints it, and words the errors about its form.
#include "support/json.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "support/error.h"
#include "support/io/text_file.h"
#include "support/utf8.h"

namespace tinyfuse {
namespace {

constexpr size_t kMaxNesting = 64;
constexpr size_t kMaxValues = 8'000'000;
constexpr size_t kLineWidth = 100;

// `end` is the offset just past the character at fault.
[[noreturn]] void fail_at(std::string_view text, size_t end, std::string_view cause) {
  int line = 1;
  int column = 1;
  for (size_t i = 0; i + 1 < end && i < text.size(); ++i) {
    const bool ends_line = text[i] == '\n' || (text[i] == '\r' && text.substr(i, 2) != "\r\n");
    line += ends_line;
    column = ends_line ? 1 : column + starts_character(text[i]);
  }
  fail("line {}, column {}: {}", line, column, cause);
}

// For text that starts with a character that no JSON value does.
const char* advice_on(std::string_view rest) {
  if (rest.starts_with('#')) return "A comment starts with //";
  if (rest.starts_with('.')) return "A number needs a digit before its point";
  const bool is_curly_quote = rest >= "\u2018" && rest < "\u2020";
  if (rest >= "\x80" && !is_curly_quote)
    return "The character there is not ASCII, and may be invisible, as a no-break space is";
  return "Text goes in straight double quotes, and the other words are true, false, null";
}

// Receives the parser's events.
class TreeBuilder {
 public:
  explicit TreeBuilder(std::string_view text) : text_(text), stream_(std::string(text)) {}

  Json parse() {
    nlohmann::json::sax_parse(stream_, this, nlohmann::json::input_format_t::json,
                              /*strict=*/true, /*ignore_comments=*/true);
    return std::move(root_);
  }

  bool null() { return add({}); }
  bool boolean(bool value) { return add({value}); }
  bool number_integer(int64_t value) { return add({value}); }
  bool number_unsigned(uint64_t value) {
    return value > INT64_MAX ? add({static_cast<double>(value)})
                             : add({static_cast<int64_t>(value)});
  }
  bool number_float(double value, const std::string&) { return add({value}); }
  bool string(std::string& value) { return add({std::move(value)}); }
  static bool binary(nlohmann::json::binary_t&) { return false; }
  bool start_object(size_t) { return open({Json::Object{}}); }
  bool start_array(size_t) { return open({Json::List{}}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& name) {
    if (!open_.back().keys.insert(name).second) {
      fail_here(fmt::format("duplicate key {}. Remove one of the two.", in_quotes(name)));
    }
    std::get<Json::Object>(open_.back().json.value).push_back({std::move(name), {}});
    return true;
  }

  bool parse_error(size_t end, const std::string&, const nlohmann::json::exception& error) {
    // The library's message is "[id] place: context - cause; last read: token; expected ...".
    std::string cause = error.what();
    const size_t dash = cause.find(" - ");
    cause.erase(0, dash == std::string::npos ? cause.find(' ') + 1 : dash + 3);
    cause = cause.substr(0, std::min<size_t>(cause.find("; last read"), 200));
    if (cause.starts_with("unexpected ']'") || cause.starts_with("unexpected '}'")) {
      cause += ". Look for a stray comma or bracket";
    } else if (cause == "invalid literal") {
      cause += std::string(". ") + advice_on(text_.substr(std::min(end - 1, text_.size())));
    }
    fail_at(text_, end, fmt::format("invalid JSON: {}.", cause));
  }

 private:
  struct Open {
    Json json;
    std::set<std::string> keys;
  };

  [[noreturn]] void fail_here(const std::string& cause) {
    fail_at(text_, stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in), cause);
  }

  bool add(Json json) {
    if (++values_ > kMaxValues)
      fail_here(fmt::format("the file is over the limit of {} values.", kMaxValues));
    if (open_.empty()) {
      root_ = std::move(json);
    } else if (auto* list = std::get_if<Json::List>(&open_.back().json.value)) {
      list->push_back(std::move(json));
    } else {
      std::get<Json::Object>(open_.back().json.value).back().value = std::move(json);
    }
    return true;
  }

  bool open(Json json) {
    if (open_.size() == kMaxNesting) {
      fail_here(fmt::format("nesting is deeper than the limit of {} levels.", kMaxNesting));
    }
    open_.push_back({std::move(json), {}});
    return true;
  }

  bool close() {
    Json json = std::move(open_.back().json);
    open_.pop_back();
    return add(std::move(json));
  }

  std::string_view text_;
  std::istringstream stream_;
  std::vector<Open> open_;
  Json root_;
  size_t values_ = 0;
};

std::string print(const Json& json, size_t indent) {
  if (const auto* flag = json.get_if<bool>()) return *flag ? "true" : "false";
  if (const auto* integer = json.get_if<int64_t>()) return std::to_string(*integer);
  if (const auto* number = json.get_if<double>()) return nlohmann::json(*number).dump();
  if (const auto* text = json.get_if<std::string>()) return in_quotes(*text);
  Names items;
  const char* brackets = "[]";
  if (const auto* list = json.get_if<Json::List>()) {
    for (const Json& item : *list) items.push_back(print(item, indent + 1));
  } else if (const auto* object = json.get_if<Json::Object>()) {
    brackets = "{}";
    for (const auto& [key, item] : *object) {
      items.push_back(in_quotes(key) + ": " + print(item, indent + 1));
    }
  } else {
    return "null";
  }
  size_t width = indent;
  for (const std::string& item : items) width += item.size() + 2;
  if (width <= kLineWidth) {
    return fmt::format("{}{}{}", brackets[0], fmt::join(items, ", "), brackets[1]);
  }
  const std::string line = "\n" + std::string(indent, ' ');
  return fmt::format("{}{} {}{}{}", brackets[0], line, fmt::join(items, "," + line + " "), line,
                     brackets[1]);
}

template <class T>
const T& expect(const Json& json, std::string_view what, std::string_view kind) {
  if (const T* value = json.get_if<T>()) return *value;
  if (json.get_if<Json::List>()) fail("{} must be {}, not a list.", what, kind);
  if (json.get_if<Json::Object>()) fail("{} must be {}, not an object.", what, kind);
  fail("{} must be {}, not {:.60}.", what, kind, to_string(json));
}

}  // namespace

const Json* Json::find(std::string_view key) const {
  if (const auto* members = get_if<Object>()) {
    for (const auto& [name, member] : *members) {
      if (name == key) return &member;
    }
  }
  return nullptr;
}

const std::string& Json::text(std::string_view what) const {
  return expect<std::string>(*this, what, "a string");
}

const Json::List& Json::list(std::string_view what) const {
  return expect<List>(*this, what, "a list");
}

const Json::Object& Json::object(std::string_view what) const {
  return expect<Object>(*this, what, "an object");
}

Names Json::names(std::string_view what) const {
  if (const auto* one = get_if<std::string>()) return {*one};
  Names result;
  for (const Json& item : list(what)) result.push_back(item.text(fmt::format("each of {}", what)));
  return result;
}

const Json& Json::at(std::string_view key) const {
  const Json* member = find(key);
  if (member != nullptr) return *member;
  // One of the others may be a misspelling.
  const auto* members = get_if<Object>();
  if (members == nullptr || members->empty()) fail("{} is missing.", in_quotes(key));
  Names present;
  for (const Member& each : *members) present.push_back(each.key);
  fail("{} is missing. The keys are {:.200}.", in_quotes(key), list_in_quotes(present));
}

const Json::List& Json::list_at(std::string_view key) const {
  static const List empty;
  const Json* member = find(key);
  return member ? member->list(in_quotes(key)) : empty;
}

const Json::Object& Json::object_at(std::string_view key) const {
  static const Object empty;
  const Json* member = find(key);
  return member ? member->object(in_quotes(key)) : empty;
}

Json parse_json(std::string_view text) {
  check_file_size(text.size(), kLargestJsonFile);
  return TreeBuilder(checked_text(text)).parse();
}

std::string to_string(const Json& json) { return print(json, 0); }

void check_keys(const Json& json, std::string_view what, const Names& known,
                std::string_view key_kind) {
  for (const auto& member : json.object(what)) {
    if (std::find(known.begin(), known.end(), member.key) != known.end()) continue;
    fail("unknown {} {}. {}", key_kind, in_quotes(member.key), suggest(member.key, known));
  }
}

void check_format(const Json& json) {
  json.object("the file");
  if (!json.find("format")) fail("\"format\" is missing. Add \"format\": 1.");
  const int64_t format = expect<int64_t>(json.at("format"), "\"format\"", "the number 1");
  if (format > 1) {
    fail("format {} is newer than this tinyfuse, which reads format 1. Upgrade tinyfuse.", format);
  }
  if (format != 1) fail("\"format\" must be the number 1, not {}.", format);
}

}  // namespace tinyfuse
