// Makes identifiers and comments of users' text, so that it stays text in generated code.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace tinyfuse {

// A lower-case identifier from the last `parts` pieces of a dotted name, without its layer numbers:
// "h.3.mlp.up" gives "mlp_up". A name with nothing usable gives "value".
std::string identifier_of(std::string_view name, int parts = 2);

// What follows a dotted name's last layer number: "h.3.mlp.up" gives "mlp.up".
std::string without_layer(std::string_view name);

// `wanted`, or else `wanted` with the first number that is free. Adds the result to `taken`.
std::string claim_name(const std::string& wanted, std::set<std::string>& taken);

// Appends a name unless it is there already, and says whether it did.
bool add_once(std::vector<std::string>& names, const std::string& name);

bool is_word_character(char c);  // of an identifier

// UTF-8 with a "?" for each character that would steer a terminal, end a line or turn one around.
std::string printable(std::string_view text);

// Text that cannot end or continue a // comment: printable, and with no backslash.
std::string comment_text(std::string_view text);

}  // namespace tinyfuse
