// JSON as a plain tree that keeps the order of keys, with the checks that its readers share.
#pragma once

#include <cstdint>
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
  std::variant<std::monostate, bool, int64_t, double, std::string, List, Object> value;

  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&value);
  }
  const Json* find(std::string_view key) const;  // null unless this is an object with the key

  // These throw an Error unless the value is of the kind asked for. `what` names it there.
  const std::string& text(std::string_view what) const;
  const List& list(std::string_view what) const;
  const Object& object(std::string_view what) const;
  Names names(std::string_view what) const;  // of a list of strings, or of one string

  const Json& at(std::string_view key) const;  // throws if the key is missing
  // The list or object under a key, which is empty if the key is missing.
  const List& list_at(std::string_view key) const;
  const Object& object_at(std::string_view key) const;
};

struct Json::Member {
  std::string key;
  Json value;
};

// Accepts comments and a byte-order mark, and refuses a duplicate key. An Error gives the line and
// the column.
Json parse_json(std::string_view text);

// Whatever fits on one line is printed on one.
std::string to_string(const Json& json);

// Throws an Error if `json` is not an object, or has a key that is not `known`.
void check_keys(const Json& json, std::string_view what, const Names& known,
                std::string_view key_kind = "key");

// Throws an Error unless the "format" key is 1.
void check_format(const Json& json);

}  // namespace tinyfuse
