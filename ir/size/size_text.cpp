// Prints and parses sizes.
#include <cctype>
#include <charconv>

#include "ir/size/size_atoms.h"
#include "support/error.h"
#include "support/work.h"

namespace tinyfuse {
namespace {

class Parser {
 public:
  Parser(std::string_view text, const std::function<Size(const std::string&)>& variable)
      : text_(text), rest_(text), variable_(variable) {}

  Size whole() {
    Size size = sum();
    if (!peek().empty()) refuse("an operator");
    return size;
  }

 private:
  Size sum() {
    Size size = product();
    while (true) {
      if (take("+")) {
        size = size + product();
      } else if (take("-")) {
        size = size - product();
      } else {
        return size;
      }
    }
  }

  Size product() {
    Size size = factor();
    while (true) {
      if (take("*")) {
        size = size * factor();
      } else if (take("//")) {
        size = floor_div(size, factor());
      } else if (take("%")) {
        size = mod(size, factor());
      } else {
        return size;
      }
    }
  }

  Size factor() {
    constexpr int kDeepest = 200;
    if (++depth_ > kDeepest) refuse("less nesting");
    Size size = take("-") ? -factor() : operand();
    --depth_;
    return size;
  }

  Size operand() {
    if (take("(")) return closed_by(")");
    peek();
    size_t length = 0;
    while (length < rest_.size() && is_word_character(rest_[length])) ++length;
    if (length == 0) refuse("a number or a name");
    const std::string word(rest_.substr(0, length));
    if (std::isdigit(static_cast<unsigned char>(word[0])) != 0) {
      int64_t number = 0;
      const auto read = std::from_chars(word.data(), word.data() + length, number);
      if (read.ec != std::errc() || read.ptr != word.data() + length) refuse("a whole number");
      rest_.remove_prefix(length);
      return number;
    }
    rest_.remove_prefix(length);
    if ((word != "min" && word != "max") || !take("(")) return variable_(word);
    const Size left = closed_by(",");
    const Size right = closed_by(")");
    return word == "min" ? min(left, right) : max(left, right);
  }

  Size closed_by(std::string_view token) {
    Size size = sum();
    if (!take(token)) refuse(fmt::format("\"{}\"", token));
    return size;
  }

  static bool is_word_character(unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '$' || c >= 0x80;
  }

  std::string_view peek() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    return rest_;
  }

  bool take(std::string_view token) {
    if (!peek().starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  [[noreturn]] void refuse(std::string_view wanted) const {
    fail("size \"{}\": expected {} at character {}", text_, wanted,
         text_.size() - rest_.size() + 1);
  }

  std::string_view text_;
  std::string_view rest_;
  const std::function<Size(const std::string&)>& variable_;
  int depth_ = 0;
};

std::string counted(std::string text) {
  count_work(std::ssize(text) / 4);
  return text;
}

}  // namespace

std::string to_string(const Size& size) {
  if (const Atom* atom = size.atom()) return counted(atom->text);
  std::string text;
  for (const Size::Term& term : size.terms()) {
    const bool negative = term.coefficient < 0;
    if (!text.empty()) text += negative ? " - " : " + ";
    if (text.empty() && negative) text += "-";
    std::string product;
    if (std::abs(term.coefficient) != 1 || term.factors.empty())
      product = std::to_string(std::abs(term.coefficient));
    for (const AtomPointer& factor : term.factors) {
      const bool divides = factor->kind == Atom::Kind::floor_div || factor->kind == Atom::Kind::mod;
      if (!product.empty()) product += " * ";
      product += divides ? "(" + factor->text + ")" : factor->text;
    }
    text += product;
  }
  return text.empty() ? "0" : counted(std::move(text));
}

Size parse_size(std::string_view text, const std::function<Size(const std::string&)>& variable) {
  return Parser(text, variable).whole();
}

}  // namespace tinyfuse
