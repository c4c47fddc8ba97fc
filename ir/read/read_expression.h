// Evaluates the expressions that a graph file writes in strings, such as "n_inner ?? 4 * n_embd".
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/size/size.h"
#include "support/json.h"

namespace tinyfuse::reader {

struct Items;
using List = std::shared_ptr<const Items>;

// What is known as a graph is read. The first is null, and a Size here always holds a symbol.
using Value = std::variant<std::monostate, bool, int64_t, double, std::string, Size, List>;

struct Items {
  std::vector<Value> values;
};

// Gives the value of a name, or throws an Error.
using Lookup = std::function<Value(const std::string&)>;

Value evaluate_expression(std::string_view text, const Lookup& lookup);
Names names_in_expression(std::string_view text);  // none if it has a syntax error
std::optional<std::string> find_syntax_error(std::string_view text);

void check_length(std::string_view text);  // of a name, an expression or any other string

// Throws an Error unless an expression could use the name. Only config keys may hold dots.
void check_identifier(const std::string& name, bool allow_dots = false);

// A JSON scalar as it stands; and the same, except that a string is an expression.
Value literal_value(const Json& json, std::string_view what);
Value value_of(const Json& json, std::string_view what, const Lookup& lookup);

// These throw an Error about `what` if the value is of another kind. 2.0 counts as whole.
bool to_bool(const Value& value, std::string_view what);
int64_t to_integer(const Value& value, std::string_view what);
double to_number(const Value& value, std::string_view what);
Size to_size(const Value& value, std::string_view what);

std::string describe(const Value& value);

// Throws an Error if a size has grown past what the range analysis handles quickly.
void check_complexity(const Size& size);

}  // namespace tinyfuse::reader
