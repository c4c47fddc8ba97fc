// Reads the lines of the files that `score` and `generate --prompts` take: text or JSON Lines.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "support/json.h"

namespace tinyfuse {

// It is if its name ends so, or if it opens as an object with a key does. `start` is its text, or
// the first lines. Throws an Error if it is one JSON array, or is named as a table is.
bool is_json_lines(const std::string& name, std::string_view start);

std::string lower_case_extension(const std::string& name);

bool is_blank(std::string_view line);

// Throws an Error for a syntax error, a repeated key, or too many values or levels.
Json parse_line(std::string_view line);

// Null counts as absent, as it does in a table that was saved with several kinds of row.
const Json* value_at(const Json& object, const char* key);
std::optional<std::string> text_at(const Json& object, const char* key);

inline constexpr double kLeastInexact = 0x1p53;  // from here on, a double may be a rounded integer

// For messages.
std::string describe_value(const Json& value);
std::string list_keys(const Json& object);

}  // namespace tinyfuse
