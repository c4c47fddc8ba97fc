// Holds JSON as a plain tree that keeps the order of keys, with the checks that its readers share.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "support/phrases.h"

namespace tinyfuse {

struct Json {
  struct Member;
  using List = std::vector<Json>;
  using Object = std::vector<Member>;
  // An integer is unsigned only if it is too large to be signed.
  std::variant<std::monostate, bool, int64_t, uint64_t, double, std::string, List, Object> value;

  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&value);
  }
  bool is_null() const { return value.index() == 0; }
  std::string_view kind() const;         // "null", "boolean", "number", "string", "array", "object"
  std::optional<double> number() const;  // of any of its three types

  // These throw an Error unless the value is of the kind asked for. `what` names it there.
  bool flag(std::string_view what) const;
  int64_t integer(std::string_view what) const;
  const std::string& text(std::string_view what) const;
  const List& list(std::string_view what) const;
  const Object& object(std::string_view what) const;
  Names names(std::string_view what) const;  // of a list of strings, or of one string

  const Json* find(std::string_view key) const;        // nullptr unless an object has the key
  const Json& operator[](std::string_view key) const;  // JSON's null in that case
  const Json& at(std::string_view key) const;          // throws in that case
  // The list, object or names under a key, which are empty if the key is missing.
  const List& list_at(std::string_view key) const;
  const Object& object_at(std::string_view key) const;
  Names names_at(std::string_view key) const;
};

// From a bool, a number, a string, or an optional, a map or a range of such values.
template <class T>
Json json_of(const T& value);

struct Json::Member {
  Member(std::string name, Json json) : key(std::move(name)), value(std::move(json)) {}
  template <class T>
  Member(std::string name, const T& plain) : key(std::move(name)), value(json_of(plain)) {}

  std::string key;
  Json value;
};

template <class T>
Json json_of(const T& value) {
  if constexpr (std::is_same_v<T, Json>) {
    return value;
  } else if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, Json::Object>) {
    return {value};
  } else if constexpr (std::is_arithmetic_v<T>) {
    return {static_cast<std::conditional_t<std::is_integral_v<T>, int64_t, double>>(value)};
  } else if constexpr (std::is_convertible_v<T, std::string_view>) {
    return {std::string(value)};
  } else if constexpr (requires { value.has_value(); }) {
    return value ? json_of(*value) : Json{};
  } else if constexpr (requires { typename T::mapped_type; }) {
    Json::Object members;
    for (const auto& [key, each] : value) members.emplace_back(key, each);
    return {std::move(members)};
  } else {
    Json::List items;
    for (const auto& each : value) items.push_back(json_of(each));
    return {std::move(items)};
  }
}

// What a parser accepts. The defaults suit files that people write.
struct JsonRules {
  bool comments = true;
  size_t unique_depth = SIZE_MAX;  // in deeper objects a key may repeat, and its last value counts
  size_t most_values = 8'000'000;
  bool is_one_line = false;  // so that an Error gives only the column
};

// An Error gives the line and the column. Nesting is limited to 64 levels.
Json parse_json(std::string_view text, const JsonRules& rules);
// For a file's bytes: also limits their size, and accepts a byte-order mark.
Json parse_json(std::string_view text);

// In both, bytes that are not UTF-8 become U+FFFD, and a number that is not finite becomes null.
std::string to_string(const Json& json);  // whatever fits on one line is printed on one
std::string to_line(const Json& json);    // with no white space

// Throws an Error if `json` is not an object, or has a key that is not `known`.
void check_keys(const Json& json, std::string_view what, const Names& known,
                std::string_view key_kind = "key");

// Throws an Error unless the "format" key is 1.
void check_format(const Json& json);

}  // namespace tinyfuse
