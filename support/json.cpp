// Looks into the Json tree, and words the errors about its form.
#include "support/json.h"

#include <algorithm>
#include <array>

#include "support/error.h"

namespace tinyfuse {
namespace {

template <class T>
const T& expect(const Json& json, std::string_view what, std::string_view kind) {
  if (const T* value = json.get_if<T>()) return *value;
  if (json.get_if<Json::List>()) fail("{} must be {}, not a list.", what, kind);
  if (json.get_if<Json::Object>()) fail("{} must be {}, not an object.", what, kind);
  fail("{} must be {}, not {:.60}.", what, kind, to_string(json));
}

}  // namespace

std::string_view Json::kind() const {
  constexpr std::array<std::string_view, 8> kKinds = {"null",   "boolean", "number", "number",
                                                      "number", "string",  "array",  "object"};
  return kKinds[value.index()];
}

std::optional<double> Json::number() const {
  if (const auto* whole = get_if<int64_t>()) return static_cast<double>(*whole);
  if (const auto* whole = get_if<uint64_t>()) return static_cast<double>(*whole);
  const auto* real = get_if<double>();
  return real ? std::optional(*real) : std::nullopt;
}

const Json* Json::find(std::string_view key) const {
  const auto* members = get_if<Object>();
  if (members == nullptr) return nullptr;
  for (auto member = members->rbegin(); member != members->rend(); ++member) {
    if (member->key == key) return &member->value;
  }
  return nullptr;
}

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  const Json* member = find(key);
  return member ? *member : null;
}

bool Json::flag(std::string_view what) const { return expect<bool>(*this, what, "true or false"); }

int64_t Json::integer(std::string_view what) const {
  return expect<int64_t>(*this, what, "a whole number");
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
  fail("{} is missing. The keys are {:.200}.", in_quotes(key), list_in_quotes(keys_of(*members)));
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

Names Json::names_at(std::string_view key) const {
  const Json* member = find(key);
  return member ? member->names(in_quotes(key)) : Names{};
}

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
