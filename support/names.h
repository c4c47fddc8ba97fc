// Making identifiers and comments of users' text, so that it stays text in generated code.
#pragma once

#include <set>
#include <string>
#include <string_view>

namespace tinyfuse {

// A lower-case identifier from the last `parts` pieces of a dotted name, without its layer numbers:
// "h.3.mlp.up" gives "mlp_up". A name with nothing usable gives "value".
std::string identifier_of(std::string_view name, int parts = 2);

// What follows a dotted name's last layer number: "h.3.mlp.up" gives "mlp.up".
std::string without_layer(std::string_view name);

// `wanted`, or else `wanted` with the first number that is free. Adds the result to `taken`.
std::string claim_name(const std::string& wanted, std::set<std::string>& taken);

// Text that cannot end or continue a // comment: printable ASCII with no backslash.
std::string comment_text(std::string_view text);

}  // namespace tinyfuse
