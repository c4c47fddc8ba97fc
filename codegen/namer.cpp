// Picks C++ names, from the graph wherever that is safe.
#include "codegen/namer.h"

#include <fmt/ranges.h>

#include <cmath>
#include <limits>
#include <sstream>

#include "support/names.h"

namespace tinyfuse {
namespace {

// C++'s keywords and predefined macros, then the names that generated code uses itself.
constexpr const char* kReserved =
    "alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t "
    "char16_t char32_t class co_await co_return co_yield compl concept const const_cast consteval "
    "constexpr constinit continue decltype default delete do double dynamic_cast else enum errno "
    "explicit export extern false float for friend goto if inline int linux long mutable namespace "
    "new noexcept not not_eq nullptr offsetof operator or or_eq private protected public register "
    "reinterpret_cast requires restrict return short signed sizeof static static_assert "
    "static_cast struct switch template this thread_local throw true try typedef typeid typename "
    "typeof union unix unsigned using va_arg va_copy va_end va_start virtual void volatile wchar_t "
    "while xor xor_eq "
    "aligned atomic_add atomic_max binade divide_fast erf_fast is_number over_each silu_fast "
    "bf16 block each_staged visit checked_position checked_position_from_end choose column cosf "
    "element erff "
    "exp_fast expf f16 f8 fabsf "
    "fetch_fresh fetch_part fetch_settled fetched floor_div floor_mod floorf functor i64 i8 "
    "infinity inside k key lane load load_if logf matrix maximum minimum not_a_number of_row part "
    "position "
    "poll powf product query receive receive_row relu request result row rsqrtf sigmoid silu sinf "
    "sqrtf in_tile staged step store sums tanh_fast tanhf task team to_bf16 to_f16 to_f8 to_i32 "
    "to_i64 "
    "u32 u64 "
    "widen wrap_abs wrap_add wrap_mul wrap_neg wrap_pow wrap_sub";

bool has_word(const std::string& code, const std::string& word) {
  for (size_t at = code.find(word); at != std::string::npos; at = code.find(word, at + 1)) {
    if ((at == 0 || !is_word_character(code[at - 1])) && !is_word_character(code[at + word.size()]))
      return true;
  }
  return false;
}

}  // namespace

bool is_reserved(const std::string& name) { return has_word(kReserved, name); }

std::string stored_type(DType dtype) {
  if (dtype == DType::f32) return "float";
  return dtype == DType::i32 ? "int" : std::string(name_of(dtype));
}

std::string computed_type(DType dtype) {
  return stored_type(is_narrow(dtype) ? DType::f32 : dtype);
}

Expression literal(const Scalar& value, DType dtype) {
  const double real = as_double(value);
  const auto binding = std::signbit(real) ? Expression::unary : Expression::primary;
  if (dtype == DType::boolean) return {real != 0 ? "true" : "false"};
  if (std::isnan(real)) return {"not_a_number()"};
  if (std::isinf(real)) return {real < 0 ? "-infinity()" : "infinity()", binding};
  const std::string digits = to_string(value);
  if (is_float(dtype))
    return {digits + (digits.find_first_of(".e") == std::string::npos ? ".0f" : "f"), binding};
  // The lowest integer has no literal of its own type.
  const std::string suffix = dtype == DType::i64 ? "ll" : "";
  const int64_t whole = std::get<int64_t>(value);
  const bool is_lowest = whole == (dtype == DType::i64 ? std::numeric_limits<int64_t>::min()
                                                       : std::numeric_limits<int32_t>::min());
  return is_lowest ? Expression{fmt::format("{}{} - 1", whole + 1, suffix), Expression::sum}
                   : Expression{digits + suffix, binding};
}

Namer::Namer(const Kernel& kernel) {
  std::istringstream words(kReserved);
  for (std::string word; words >> word;) taken_.insert(word);
  taken_.insert(kernel.template_function);
  for (const NamedSize& size : kernel.sizes) taken_.insert(size.name);
  for (const Function& function : kernel.functions) taken_.insert(function.name);
  parameters_.resize(kernel.parameters.size());
  // Sizes come last, but have first choice, so that `tokens` in the code is the graph's `tokens`.
  for (auto i = static_cast<int>(parameters_.size()) - 1; i >= 0; --i) {
    const Parameter& parameter = kernel.parameters[i];
    parameters_[i] = local(parameter.name.text);
    if (parameter.kind == Parameter::Kind::size) bind(parameter.symbol, parameters_[i]);
  }
}

std::string Namer::local(const std::string& text, const std::string& suffix) {
  return claim_name(identifier_of(text) + suffix, taken_);
}

Expression Namer::atom(const Atom& atom) const {
  if (atom.is_variable()) {
    const auto named = variables_.find(atom.text);
    return {named != variables_.end() ? named->second : atom.text.substr(1)};
  }
  const Expression left = size(atom.left);
  const Expression right = size(atom.right);
  const bool divides = atom.kind == Atom::Kind::floor_div;
  if ((divides || atom.kind == Atom::Kind::mod) && provably_le(0, atom.left) &&
      provably_le(1, atom.right)) {
    return {left.within(Expression::product) + (divides ? " / " : " % ") +
                right.within(Expression::unary),
            Expression::product};
  }
  const char* function = divides                        ? "floor_div"
                         : atom.kind == Atom::Kind::mod ? "floor_mod"
                         : atom.kind == Atom::Kind::min ? "minimum"
                                                        : "maximum";
  return {fmt::format("{}<Index>({}, {})", function, left.text, right.text)};
}

Expression Namer::size(const Size& size) const {
  if (size == 0) return {"0"};
  if (const Atom* only = size.atom()) return atom(*only);
  // The largest strides first, as an offset is usually written.
  std::vector<Size::Term> terms = size.terms();
  std::stable_sort(terms.begin(), terms.end(), [](const Size::Term& a, const Size::Term& b) {
    const auto rank = [](const Size::Term& term) {
      return std::tuple(term.coefficient > 0, term.factors.size(), std::abs(term.coefficient));
    };
    return rank(a) > rank(b);
  });
  std::string text;
  // In an offset such as (head - 32) * 4096 + column, the 32 says more than its product would.
  const int64_t stride = terms[0].coefficient;
  if (const int64_t constant = terms.back().coefficient;
      terms.size() > 2 && terms[0].factors.size() == 1 && stride > 1 &&
      terms.back().factors.empty() && constant <= -stride) {
    const int64_t first = (stride - 1 - constant) / stride;
    text = fmt::format("({} - {}) * {}", atom(*terms[0].factors[0]).within(Expression::sum), first,
                       stride);
    terms.erase(terms.begin());
    if ((terms.back().coefficient += first * stride) == 0) terms.pop_back();
  }
  for (const Size::Term& term : terms) {
    std::vector<std::string> factors;
    for (const auto& factor : term.factors)
      factors.push_back(
          atom(*factor).within(factors.empty() ? Expression::product : Expression::unary));
    if (std::abs(term.coefficient) != 1 || factors.empty())
      factors.push_back(std::to_string(std::abs(term.coefficient)));
    text += term.coefficient < 0 ? (text.empty() ? "0 - " : " - ") : (text.empty() ? "" : " + ");
    text += fmt::format("{}", fmt::join(factors, " * "));
  }
  if (size.constant() > 0) return {text};
  return {text, size.terms().size() == 1 && terms[0].coefficient > 0 ? Expression::product
                                                                     : Expression::sum};
}

std::string Namer::all_hold(const std::vector<Size>& nonnegative) const {
  std::vector<std::string> tests;
  for (const Size& condition : nonnegative) {
    std::vector<Size::Term> gains = condition.terms();
    std::erase_if(gains, [](const Size::Term& term) { return term.coefficient < 0; });
    const Size larger(gains);
    const Size smaller = larger - condition;
    tests.push_back(larger.constant()
                        ? fmt::format("{} < {}", size(smaller).text, size(larger + 1).text)
                        : fmt::format("{} >= {}", size(larger).text, size(smaller).text));
  }
  return fmt::format("{}", fmt::join(tests, " && "));
}

std::string Namer::declare(const std::vector<std::string>& variables, const std::string& code) {
  std::vector<std::string> declarations;
  for (const std::string& variable : variables) {
    const std::string name = variable.substr(1);
    declarations.push_back(has_word(code, name) ? "Index " + name : "Index");
  }
  return fmt::format("{}", fmt::join(declarations, ", "));
}

}  // namespace tinyfuse
