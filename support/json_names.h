// Lists of names, from JSON and from maps.
#pragma once

#include "support/json.h"

namespace tinyfuse {

// The string or the list of them under a key, or none if the key is missing.
inline Names names_at(const Json& json, std::string_view key) {
  const Json* member = json.find(key);
  return member ? member->names(in_quotes(key)) : Names{};
}

template <class Map>
Names keys_of(const Map& map) {
  Names keys;
  keys.reserve(map.size());
  for (const auto& [key, value] : map) keys.push_back(key);
  return keys;
}

}  // namespace tinyfuse
