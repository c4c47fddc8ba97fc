// Parses and prints JSON. No other file includes nlohmann's library, which is slow to compile.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "support/error.h"
#include "support/io/text_file.h"
#include "support/json.h"
#include "support/utf8.h"

namespace tinyfuse {
namespace {

constexpr size_t kMaxNesting = 64;
constexpr size_t kLineWidth = 100;

// `end` is the offset just past the character at fault.
[[noreturn]] void fail_at(std::string_view text, size_t end, std::string_view cause,
                          bool is_one_line) {
  int line = 1;
  int column = 1;
  for (size_t i = 0; i + 1 < end && i < text.size(); ++i) {
    const bool ends_line = text[i] == '\n' || (text[i] == '\r' && text.substr(i, 2) != "\r\n");
    line += ends_line;
    column = ends_line ? 1 : column + starts_character(text[i]);
  }
  if (is_one_line) fail("column {}: {}", column, cause);
  fail("line {}, column {}: {}", line, column, cause);
}

// For text that starts with a character that no JSON value does.
const char* advice_on(std::string_view rest, bool comments) {
  if (comments && rest.starts_with('#')) return "A comment starts with //";
  if (rest.starts_with('.')) return "A number needs a digit before its point";
  const bool is_curly_quote = rest >= "\u2018" && rest < "\u2020";
  if (rest >= "\x80" && !is_curly_quote)
    return "The character there is not ASCII, and may be invisible, as a no-break space is";
  return "Text goes in straight double quotes, and the other words are true, false, null";
}

// Reads the text for the parser, and keeps its place where the builder can see it.
struct Cursor {
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = ptrdiff_t;
  using pointer = const char*;
  using reference = char;
  const char** place;

  char operator*() const { return **place; }
  Cursor& operator++() {
    ++*place;
    return *this;
  }
  bool operator==(const Cursor& other) const { return *place == *other.place; }
};

// Receives the parser's events.
class TreeBuilder {
 public:
  TreeBuilder(std::string_view text, const JsonRules& rules)
      : text_(text), rules_(rules), next_(text.data()) {}

  Json parse() {
    const char* end = text_.data() + text_.size();
    nlohmann::json::sax_parse(Cursor{&next_}, Cursor{&end}, this,
                              nlohmann::json::input_format_t::json,
                              /*strict=*/true, rules_.comments);
    return std::move(root_);
  }

  bool null() { return add({}); }
  bool boolean(bool value) { return add({value}); }
  bool number_integer(int64_t value) { return add({value}); }
  bool number_unsigned(uint64_t value) {
    return value > INT64_MAX ? add({value}) : add({static_cast<int64_t>(value)});
  }
  bool number_float(double value, const std::string&) { return add({value}); }
  bool string(std::string& value) { return add({std::move(value)}); }
  static bool binary(nlohmann::json::binary_t&) { return false; }
  bool start_object(size_t) { return open({Json::Object{}}); }
  bool start_array(size_t) { return open({Json::List{}}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& name) {
    if (open_.size() <= rules_.unique_depth && !open_.back().keys.insert(name).second) {
      fail_here(fmt::format("duplicate key {}. Remove one of the two.", in_quotes(name)));
    }
    std::get<Json::Object>(open_.back().json.value).emplace_back(std::move(name), Json{});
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
      cause += std::string(". ") +
               advice_on(text_.substr(std::min(end - 1, text_.size())), rules_.comments);
    }
    fail_at(text_, end, fmt::format("invalid JSON: {}.", cause), rules_.is_one_line);
  }

 private:
  struct Open {
    Json json;
    std::set<std::string> keys;
  };

  [[noreturn]] void fail_here(const std::string& cause) {
    fail_at(text_, next_ - text_.data(), cause, rules_.is_one_line);
  }

  bool add(Json json) {
    if (++values_ > rules_.most_values)
      fail_here(fmt::format("it holds more than the limit of {} values.", rules_.most_values));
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
  JsonRules rules_;
  const char* next_;
  std::vector<Open> open_;
  Json root_;
  size_t values_ = 0;
};

// A float keeps its point, so that it is read back as one.
std::string print_number(double number) {
  if (!std::isfinite(number)) return "null";
  const std::string digits = fmt::format("{}", number);
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

// With a negative `indent`, it prints no white space.
std::string print(const Json& json, int indent) {
  if (const auto* flag = json.get_if<bool>()) return *flag ? "true" : "false";
  if (const auto* integer = json.get_if<int64_t>()) return std::to_string(*integer);
  if (const auto* integer = json.get_if<uint64_t>()) return std::to_string(*integer);
  if (const auto* number = json.get_if<double>()) return print_number(*number);
  if (const auto* text = json.get_if<std::string>()) return in_quotes(*text);
  const bool is_spaced = indent >= 0;
  const int inner = is_spaced ? indent + 1 : indent;
  Names items;
  const char* brackets = "[]";
  if (const auto* list = json.get_if<Json::List>()) {
    for (const Json& item : *list) items.push_back(print(item, inner));
  } else if (const auto* object = json.get_if<Json::Object>()) {
    brackets = "{}";
    for (const auto& [key, item] : *object)
      items.push_back(in_quotes(key) + (is_spaced ? ": " : ":") + print(item, inner));
  } else {
    return "null";
  }
  size_t width = is_spaced ? indent : 0;
  for (const std::string& item : items) width += item.size() + 2;
  if (!is_spaced || width <= kLineWidth)
    return fmt::format("{}{}{}", brackets[0], fmt::join(items, is_spaced ? ", " : ","),
                       brackets[1]);
  const std::string line = "\n" + std::string(indent, ' ');
  return fmt::format("{}{} {}{}{}", brackets[0], line, fmt::join(items, "," + line + " "), line,
                     brackets[1]);
}

}  // namespace

Json parse_json(std::string_view text, const JsonRules& rules) {
  return TreeBuilder(text, rules).parse();
}

Json parse_json(std::string_view text) {
  check_file_size(text.size(), kLargestJsonFile);
  return parse_json(checked_text(text), {});
}

std::string to_string(const Json& json) { return print(json, 0); }
std::string to_line(const Json& json) { return print(json, -1); }

std::string in_quotes(std::string_view text) {
  const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (std::all_of(text.begin(), text.end(), is_plain)) return fmt::format("\"{}\"", text);
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace tinyfuse
