// Parses an expression into a tree and evaluates it. Operators are Python's, with ?? for null.
#include "ir/read/read_expression.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "ir/read/read_limits.h"
#include "support/error.h"
#include "support/work.h"

namespace tinyfuse::reader {
namespace {

struct Expression {
  std::string op;  // an operator, a function, "name", "item", "list" or "literal"
  std::vector<Expression> operands;
  Value value;  // the literal, or the name
};

const std::map<std::string, Value> kWords = {
    {"true", true}, {"false", false}, {"null", {}}, {"inf", HUGE_VAL}, {"nan", std::nan("")}};
const Names kKeywords = {"and", "or", "not", "if", "else"};
const Names kFunctions = {"min", "max", "sqrt", "log", "exp", "floor", "len"};

// How tightly each operator binds.
constexpr int kNot = 4;
constexpr int kComparison = 5;
constexpr int kNegation = 9;
const std::map<std::string, int, std::less<>> kBinary = {
    {"if", 1}, {"or", 2}, {"and", 3}, {"==", 5}, {"!=", 5},  {"<", 5},
    {"<=", 5}, {">", 5},  {">=", 5},  {"??", 6}, {"+", 7},   {"-", 7},
    {"*", 8},  {"/", 8},  {"//", 8},  {"%", 8},  {"**", 10}, {"in", 5}};

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool continues_name(char c) { return is_letter(c) || is_digit(c) || c == '.'; }
bool has(const Names& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {
    check_length(text);
    advance();
  }

  Expression whole() {
    Expression result = binary(0);
    if (!token_.empty()) unexpected("an operator");
    return result;
  }

 private:
  size_t token_length() const {
    if (rest_.empty()) return 0;
    if (is_letter(rest_[0])) {
      return std::find_if_not(rest_.begin(), rest_.end(), continues_name) - rest_.begin();
    }
    if (is_digit(rest_[0])) {
      double ignored = 0;
      return std::from_chars(rest_.data(), rest_.data() + rest_.size(), ignored).ptr - rest_.data();
    }
    if (rest_[0] == '\'') {
      const size_t end = rest_.find('\'', 1);
      if (end == std::string::npos) fail("a string lacks its closing quote.");
      return end + 1;
    }
    return rest_.size() > 1 && kBinary.contains(rest_.substr(0, 2)) ? 2 : 1;
  }

  std::string advance() {
    count_work(8 + std::ssize(token_) / 8);
    std::string previous = token_;
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    token_ = rest_.substr(0, token_length());
    rest_.remove_prefix(token_.size());
    return previous;
  }

  bool accept(std::string_view token) {
    if (token_ != token) return false;
    advance();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) unexpected(in_quotes(token));
  }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    if (token_.empty()) fail("expected {} but found the end.", wanted);
    fail("expected {} but found {}{}.", wanted, in_quotes(token_ + std::string(rest_)),
         (token_[0] & 0x80) != 0 ? ", which is not ASCII" : "");
  }

  // An expression whose operators all bind more tightly than `floor`.
  Expression binary(int floor) {
    Expression left = primary();
    while (kBinary.contains(token_) && kBinary.at(token_) > floor) {
      const int binding = kBinary.at(token_);
      Expression next{advance()};
      next.operands.push_back(std::move(left));
      next.operands.push_back(binary(next.op == "**" ? kNegation : binding));
      if (next.op == "if") {
        expect("else");
        next.operands.push_back(binary(0));
      }
      left = std::move(next);
    }
    return left;
  }

  // A list in braces would copy the operand, and with it all that is nested there.
  Expression applied(const std::string& op, int floor) {
    Expression result{op};
    result.operands.push_back(binary(floor));
    return result;
  }

  Expression primary() {
    if (accept("-")) return applied("negate", kNegation);
    if (accept("not")) return applied("not", kNot);
    if (accept("(")) {
      Expression inner = binary(0);
      expect(")");
      return inner;
    }
    if (accept("[")) return list();
    if (token_.starts_with('\'')) {
      const std::string text = advance();
      return {"literal", {}, text.substr(1, text.size() - 2)};
    }
    if (is_digit(token_[0])) return {"literal", {}, number(advance())};
    if (!is_letter(token_[0]) || has(kKeywords, token_)) unexpected("a name or a number");
    const std::string name = advance();
    if (kWords.contains(name)) return {"literal", {}, kWords.at(name)};
    if (accept("(")) return call(name);
    if (!accept("[")) return {"name", {}, name};
    Expression item = applied("item", 0);
    item.value = name;
    expect("]");
    return item;
  }

  Expression list() {
    Expression result = applied("list", 0);
    while (accept(",")) result.operands.push_back(binary(0));
    expect("]");
    return result;
  }

  Expression call(const std::string& name) {
    if (!has(kFunctions, name)) {
      fail("unknown function {}. {}", in_quotes(name), suggest(name, kFunctions));
    }
    Expression result = applied(name, 0);
    if (name == "min" || name == "max") {
      expect(",");
      result.operands.push_back(binary(0));
    }
    expect(")");
    return result;
  }

  static Value number(const std::string& text) {
    const char* end = text.data() + text.size();
    int64_t integer = 0;
    const auto parsed = std::from_chars(text.data(), end, integer);
    if (parsed.ptr == end && parsed.ec == std::errc()) return integer;
    double real = 0;
    if (std::from_chars(text.data(), end, real).ec != std::errc())
      fail("{} is out of range.", text);
    return real;
  }

  std::string_view rest_;
  std::string token_;
};

template <class T>
bool is(const Value& value) {
  return std::holds_alternative<T>(value);
}

bool is_number(const Value& value) { return is<int64_t>(value) || is<double>(value); }

Value compare(const std::string& op, const Value& a, const Value& b) {
  if (is<Size>(a) || is<Size>(b)) fail("a symbol cannot be compared as the graph is read.");
  if ((op == "==" || op == "!=") && !(is_number(a) && is_number(b))) {
    return (a == b) == (op == "==");
  }
  const std::partial_ordering order =
      is<int64_t>(a) && is<int64_t>(b)
          ? std::partial_ordering(std::get<int64_t>(a) <=> std::get<int64_t>(b))
          : to_number(a, "each side of " + op) <=> to_number(b, "each side of " + op);
  if (op == "!=") return !std::is_eq(order);
  if (std::is_eq(order)) return op.ends_with('=');
  return op[0] == '<' ? std::is_lt(order) : op[0] == '>' && std::is_gt(order);
}

Size on_sizes(const std::string& op, const Size& a, const Size& b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "//") return floor_div(a, b);
  if (op == "%") return mod(a, b);
  if (op == "min") return min(a, b);
  if (op == "max") return max(a, b);
  fail("{} does not apply to a symbol. Sizes take + - * // % min and max.", op);
}

double on_numbers(const std::string& op, double a, double b) {
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "/") return a / b;
  if (op == "//") return std::floor(a / b);
  if (op == "%") return a - b * std::floor(a / b);
  if (op == "**") return std::pow(a, b);
  return op == "min" ? std::min(a, b) : std::max(a, b);
}

Value arithmetic(const std::string& op, const Value& a, const Value& b) {
  const std::string what = "each side of " + op;
  const bool divides = op == "/" || op == "//" || op == "%";
  if (divides && is_number(b) && to_number(b, what) == 0) fail("it divides by zero.");
  const bool whole = is<int64_t>(a) && is<int64_t>(b) && op != "/" && op != "**";
  if (!whole && !is<Size>(a) && !is<Size>(b)) {
    return on_numbers(op, to_number(a, what), to_number(b, what));
  }
  const Size result = on_sizes(op, to_size(a, what), to_size(b, what));
  if (const auto constant = result.constant()) return *constant;
  check_complexity(result);
  return result;
}

const std::vector<Value>& to_list(const Value& value, std::string_view what) {
  if (!is<List>(value)) fail("{} must be a list, not {}.", what, describe(value));
  return std::get<List>(value)->values;
}

// As in Python: an item of a list, or a part of a string.
bool is_within(const Value& part, const Value& whole) {
  if (is<std::string>(part) && is<std::string>(whole))
    return std::get<std::string>(whole).find(std::get<std::string>(part)) != std::string::npos;
  return std::ranges::any_of(to_list(whole, "the right side of in"), [&](const Value& item) {
    count_work(1);
    return std::get<bool>(compare("==", part, item));
  });
}

Value item_of(const std::string& name, const Value& index, const Lookup& lookup) {
  const Value list = lookup(name);
  const std::vector<Value>& values = to_list(list, name);
  const int64_t place = to_integer(index, "a place in a list");
  if (place < 0 || place >= values.size()) {
    fail("{} is {}, which has no item {}.", name, describe(list), place);
  }
  return values[place];
}

Value evaluate(const Expression& expression, const Lookup& lookup) {
  const std::string& op = expression.op;
  const auto operand = [&](int k) { return evaluate(expression.operands[k], lookup); };
  const auto condition = [&](int k) { return to_bool(operand(k), "the condition of " + op); };
  if (op == "literal") return expression.value;
  if (op == "name") return lookup(std::get<std::string>(expression.value));
  if (op == "item") return item_of(std::get<std::string>(expression.value), operand(0), lookup);
  if (op == "list") {
    Items items;
    for (const Expression& item : expression.operands) {
      items.values.push_back(evaluate(item, lookup));
      if (is<List>(items.values.back())) fail("a list cannot hold a list.");
    }
    return std::make_shared<const Items>(std::move(items));
  }
  if (op == "not") return !condition(0);
  if (op == "and") return condition(0) && condition(1);
  if (op == "or") return condition(0) || condition(1);
  if (op == "if") return operand(condition(1) ? 0 : 2);
  const Value first = operand(0);
  if (op == "??") return is<std::monostate>(first) ? operand(1) : first;
  if (op == "in") return is_within(first, operand(1));
  if (op == "len") return std::ssize(to_list(first, "the argument of len"));
  if (op == "negate") return arithmetic("*", int64_t{-1}, first);
  if (expression.operands.size() == 1) {
    const double x = to_number(first, "the argument of " + op);
    if (op == "floor") return to_integer(std::floor(x), "the result of floor");
    return op == "sqrt" ? std::sqrt(x) : op == "log" ? std::log(x) : std::exp(x);
  }
  const bool compares = kBinary.contains(op) && kBinary.at(op) == kComparison;
  return compares ? compare(op, first, operand(1)) : arithmetic(op, first, operand(1));
}

void add_names(const Expression& expression, Names& names) {
  if (expression.op == "name" || expression.op == "item")
    names.push_back(std::get<std::string>(expression.value));
  for (const Expression& operand : expression.operands) add_names(operand, names);
}

}  // namespace

Names names_in_expression(std::string_view text) {
  Names names;
  if (!find_syntax_error(text)) add_names(Parser(text).whole(), names);
  return names;
}

Value evaluate_expression(std::string_view text, const Lookup& lookup) {
  Expression expression;
  try {
    expression = Parser(text).whole();
    return evaluate(expression, lookup);
  } catch (const Error& error) {
    if (expression.op == "name") throw;
    fail("in {}: {}", in_quotes(text.substr(0, 100)), error.what());
  }
}

std::optional<std::string> find_syntax_error(std::string_view text) {
  try {
    Parser(text).whole();
    return std::nullopt;
  } catch (const Error& error) {
    count_work(0);  // fails again if that was the cause
    return error.what();
  }
}

void check_length(std::string_view text) {
  if (text.size() <= kMaxTextBytes) return;
  fail("the text that starts {} is over the limit of {} bytes.", in_quotes(text.substr(0, 40)),
       kMaxTextBytes);
}

void check_identifier(const std::string& name, bool allow_dots) {
  if (!is_letter(name[0]) || !std::all_of(name.begin(), name.end(), continues_name) ||
      (!allow_dots && name.find('.') != std::string::npos)) {
    fail("{} must be ASCII letters, digits and _, with no digit first.", in_quotes(name));
  }
  if (kWords.contains(name) || has(kKeywords, name)) {
    fail("{} is a reserved word. Choose another name.", in_quotes(name));
  }
}

Value literal_value(const Json& json, std::string_view what) {
  if (const auto* flag = json.get_if<bool>()) return *flag;
  if (const auto* integer = json.get_if<int64_t>()) return *integer;
  if (const std::optional<double> number = json.number()) return *number;
  if (const auto* text = json.get_if<std::string>()) {
    with_error_context(std::string(what), [&] { check_length(*text); });
    return *text;
  }
  if (json.get_if<std::monostate>()) return {};
  fail("{} must be one value, not {}.", what, json.get_if<Json::List>() ? "a list" : "an object");
}

Value value_of(const Json& json, std::string_view what, const Lookup& lookup) {
  const auto* text = json.get_if<std::string>();
  return text ? evaluate_expression(*text, lookup) : literal_value(json, what);
}

bool to_bool(const Value& value, std::string_view what) {
  if (!is<bool>(value)) fail("{} must be true or false, not {}.", what, describe(value));
  return std::get<bool>(value);
}

int64_t to_integer(const Value& value, std::string_view what) {
  if (is<int64_t>(value)) return std::get<int64_t>(value);
  if (is<Size>(value)) fail("{} cannot depend on a symbol, but is {}.", what, describe(value));
  const auto* number = std::get_if<double>(&value);
  if (number == nullptr || std::floor(*number) != *number || std::abs(*number) >= 0x1p63) {
    fail("{} must be a whole number that fits 64 bits, not {}.", what, describe(value));
  }
  return static_cast<int64_t>(*number);
}

double to_number(const Value& value, std::string_view what) {
  if (is<int64_t>(value)) return static_cast<double>(std::get<int64_t>(value));
  if (is<Size>(value)) fail("{} cannot depend on a symbol, but is {}.", what, describe(value));
  if (!is<double>(value)) fail("{} must be a number, not {}.", what, describe(value));
  return std::get<double>(value);
}

Size to_size(const Value& value, std::string_view what) {
  return is<Size>(value) ? std::get<Size>(value) : Size(to_integer(value, what));
}

std::string describe(const Value& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  if (const auto* integer = std::get_if<int64_t>(&value)) return std::to_string(*integer);
  if (const auto* number = std::get_if<double>(&value)) return fmt::format("{}", *number);
  if (const auto* text = std::get_if<std::string>(&value)) return in_quotes(*text);
  if (const auto* size = std::get_if<Size>(&value)) return to_string(*size);
  if (const auto* list = std::get_if<List>(&value)) {
    return fmt::format("a list of {}", (*list)->values.size());
  }
  return "null";
}

void check_complexity(const Size& size) {
  if (size.constant()) return;
  if (size.terms().size() > kMaxSizeTerms || to_string(size).size() > kMaxSizeText) {
    fail("a size is over the limit of {} terms or {} characters.", kMaxSizeTerms, kMaxSizeText);
  }
}

}  // namespace tinyfuse::reader
