// Implements the algebra of sizes: the normal form, and rules that remove divisions from maps.
#include "ir/size/size.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <numeric>
#include <utility>

#include "ir/size/size_atoms.h"
#include "ir/size/size_cache.h"
#include "support/error.h"
#include "support/work.h"

namespace tinyfuse {
namespace {

using Term = Size::Term;
using Kind = Atom::Kind;

bool atom_before(const AtomPointer& a, const AtomPointer& b) { return a->text < b->text; }

// Orders products by their factors, with more factors first, so the constant term comes last.
std::strong_ordering compare_factors(const Term& a, const Term& b) {
  if (a.factors.size() != b.factors.size()) return b.factors.size() <=> a.factors.size();
  for (size_t i = 0; i < a.factors.size(); ++i) {
    if (a.factors[i] == b.factors[i]) continue;
    if (const auto order = a.factors[i]->text <=> b.factors[i]->text; order != 0) return order;
  }
  return std::strong_ordering::equal;
}

Size of_term(Term term) {
  std::vector<Term> terms;
  terms.push_back(std::move(term));
  return Size(std::move(terms));
}

std::optional<Term> divide_exactly(const Term& a, const Term& b) {
  if (a.coefficient % b.coefficient != 0 ||
      !std::includes(a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(),
                     atom_before)) {
    return std::nullopt;
  }
  Term quotient{a.coefficient / b.coefficient, {}};
  std::set_difference(a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(),
                      std::back_inserter(quotient.factors), atom_before);
  return quotient;
}

Term common_factor(const Term& a, const Term& b) {
  Term common{std::gcd(a.coefficient, b.coefficient), {}};
  std::set_intersection(a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(),
                        std::back_inserter(common.factors), atom_before);
  return common;
}

// Whether every term of `part` but its constant stands in `whole`.
bool holds_terms(const Size& whole, const Size& part) {
  return std::all_of(part.terms().begin(), part.terms().end(), [&](const Term& wanted) {
    return wanted.factors.empty() ||
           std::any_of(whole.terms().begin(), whole.terms().end(), [&](const Term& term) {
             return term.coefficient == wanted.coefficient && compare_factors(term, wanted) == 0;
           });
  });
}

// a = quotient * divisor + rest, with every evident multiple of the divisor in the quotient.
struct Division {
  Size quotient;
  Size rest;
};

Division take_multiples(const Size& a, const Size& divisor) {
  Division division{0, a};
  for (const Term& term : a.terms()) {
    std::optional<Term> times = divide_exactly(term, divisor.terms().front());
    if (const auto number = divisor.constant(); number && term.factors.empty()) {
      times = Term{floor_divide(term.coefficient, *number), {}};
    }
    if (!times) continue;
    const Size multiple = of_term(*times) * divisor;
    if (!holds_terms(division.rest, multiple)) continue;
    division = {plain_sum(division.quotient, of_term(*times)), plain_sum(division.rest, -multiple)};
  }
  return division;
}

bool lies_below(const Size& a, const Size& limit) {
  return provably_nonnegative(a) && provably_nonnegative(plain_sum(limit, -plain_sum(a, 1)));
}

// Both results of dividing by a positive divisor. They are found together since they share rules.
Division divide(const Size& a, const Size& divisor);

// Splits off low digits that cannot carry: with 0 <= e < 8, (8 i + e) // 64 is i // 8.
std::optional<Division> drop_low_digits(const Size& a, const Term& divisor) {
  for (const Term& term : a.terms()) {
    const Term unit = common_factor(term, divisor);
    const Size step = of_term(unit);
    if (step != 1 && step != of_term(divisor)) {
      const Division digits = take_multiples(a, step);
      if (const auto smaller = divide_exactly(divisor, unit);
          smaller && lies_below(digits.rest, step)) {
        const Division high = divide(digits.quotient, of_term(*smaller));
        return Division{high.quotient, high.rest * step + digits.rest};
      }
    }
    // The same where it is an atom, and not a coefficient, that is known to be a multiple.
    const int64_t multiple = std::gcd(multiple_of(of_term(term)), divisor.coefficient);
    std::vector<Term> low_terms;
    for (const Term& other : a.terms()) {
      if (!provably_multiple(of_term(other), multiple)) low_terms.push_back(other);
    }
    if (const Size low(low_terms); low != 0 && lies_below(low, multiple)) {
      const Division high = divide(plain_sum(a, -low), of_term(divisor));
      return Division{high.quotient, high.rest + low};
    }
  }
  return std::nullopt;
}

// Dividing what is itself a quotient or a remainder.
std::optional<Division> divide_nested(const Size& a, const Size& divisor) {
  const Atom* inner = a.atom();
  if (inner == nullptr || inner->is_variable() || inner->right.constant() == 0 ||
      range_of(inner->right).min < 0) {
    return std::nullopt;
  }
  if (inner->kind == Kind::floor_div) {
    return Division{floor_div(inner->left, inner->right * divisor),
                    make_atom(Kind::mod, a, divisor)};
  }
  if (inner->kind == Kind::mod) {
    if (const Division period = take_multiples(inner->right, divisor); period.rest == 0) {
      const Division whole = divide(inner->left, divisor);
      return Division{mod(whole.quotient, period.quotient), whole.rest};
    }
  }
  return std::nullopt;
}

Division divide(const Size& a, const Size& divisor) {
  Division evident = take_multiples(a, divisor);
  const Size& rest = evident.rest;
  if (rest == 0 || lies_below(rest, divisor)) return evident;
  for (const int64_t carry : {-1, 1}) {
    const Size carried = plain_sum(rest, -carry * divisor);
    if (lies_below(carried, divisor)) return {plain_sum(evident.quotient, carry), carried};
  }

  std::optional<Division> more = divide_nested(rest, divisor);
  if (!more && divisor.terms().size() == 1) more = drop_low_digits(rest, divisor.terms().front());
  if (!more)
    more = {make_atom(Kind::floor_div, rest, divisor), make_atom(Kind::mod, rest, divisor)};
  return {plain_sum(evident.quotient, more->quotient), more->rest};
}

// A divisor that is a size counts as positive: where it is 0, the tensor has no element to index.
Division divide_any(const Size& a, const Size& b) {
  const std::optional<int64_t> divisor = b.constant();
  if (divisor == 0) return {0, 0};
  if (divisor == 1) return {a, 0};
  if (const std::optional<int64_t> number = a.constant(); number && divisor > 0) {
    const int64_t quotient = floor_divide(*number, *divisor);
    return {quotient, *number - quotient * *divisor};
  }
  if (range_of(b).min >= 0) return divide(a, b);
  if (range_of(b).max < 0) {
    const Division negated = divide(-a, -b);
    return {negated.quotient, -negated.rest};
  }
  return {make_atom(Kind::floor_div, a, b), make_atom(Kind::mod, a, b)};
}

// s * (x % d) + s * d * (x // d) is s * x. This is what undoes a reshape.
Size join_digits(Size sum) {
  if (sum.terms().size() < 2) return sum;
  for (const Term& term : sum.terms()) {
    for (const AtomPointer& digit : term.factors) {
      if (digit->kind != Kind::mod || range_of(digit->right).min < 0) continue;
      const Size scale = of_term(divide_exactly(term, {1, {digit}}).value_or(term));
      const Size high = scale * digit->right * floor_div(digit->left, digit->right);
      if (high.constant() || !holds_terms(sum, high)) continue;
      return plain_sum(plain_sum(sum, -of_term(term)), -high) + scale * digit->left;
    }
  }
  return sum;
}

bool is_number(const std::vector<Term>& terms) {
  return terms.size() == 1 && terms[0].factors.empty();
}

// Whether it is a number so small that no sum or product of two such can overflow.
bool is_small(const std::optional<int64_t>& number) {
  return number && std::in_range<int32_t>(*number);
}

[[noreturn]] void overflow() { fail("a size is too large: it does not fit in 64 bits"); }

Size multiply(const Size& a, const Size& b) {
  constexpr size_t kMostTerms = 4096;
  constexpr size_t kMostFactors = 64;
  if (a.terms().size() * b.terms().size() > kMostTerms)
    fail("a size expression has too many terms");
  std::vector<Term> terms;
  terms.reserve(a.terms().size() * b.terms().size());
  for (const Term& left : a.terms()) {
    for (const Term& right : b.terms()) {
      Term product = left;
      if (__builtin_mul_overflow(left.coefficient, right.coefficient, &product.coefficient))
        overflow();
      product.factors.insert(product.factors.end(), right.factors.begin(), right.factors.end());
      if (product.factors.size() > kMostFactors) fail("a size expression has too many factors");
      terms.push_back(std::move(product));
    }
  }
  return Size(std::move(terms));
}

}  // namespace

std::shared_ptr<const Size::Sum> Size::share(std::vector<Term> terms) {
  if (terms.empty()) return nullptr;
  uint64_t hash = 0;
  for (const Term& term : terms) {
    if (term.coefficient < -kUnbounded || term.coefficient > kUnbounded) overflow();
    hash = mix_hash(hash, term.coefficient);
    for (const AtomPointer& factor : term.factors) hash = mix_hash(hash, factor->hash);
  }
  const auto constant = is_number(terms) ? std::optional(terms[0].coefficient) : std::nullopt;
  return std::make_shared<const Sum>(Sum{std::move(terms), hash, constant});
}

// Most sizes are small numbers. Each of those is made once and never freed, so that making it again
// allocates nothing, and a copy counts no reference.
Size::Size(int64_t value) {
  constexpr int64_t kMost = 1 << 14;
  static std::array<std::atomic<const std::shared_ptr<const Sum>*>, 2 * kMost + 1> numbers;
  if (value == 0) return;
  if (value < -kMost || value > kMost) {
    sum_ = share({{value, {}}});
    return;
  }
  auto& kept = numbers[value + kMost];
  const std::shared_ptr<const Sum>* owner = kept.load();
  if (owner == nullptr) {
    auto made = std::make_unique<const std::shared_ptr<const Sum>>(share({{value, {}}}));
    if (kept.compare_exchange_strong(owner, made.get())) owner = made.release();
  }
  sum_ = {std::shared_ptr<void>(), owner->get()};
}

Size::Size(std::vector<Term> terms) {
  count_work(1 + std::ssize(terms));
  for (Term& term : terms) std::sort(term.factors.begin(), term.factors.end(), atom_before);
  std::sort(terms.begin(), terms.end(),
            [](const Term& a, const Term& b) { return compare_factors(a, b) < 0; });
  // Like terms are gathered in the last of them.
  for (size_t i = 1; i < terms.size(); ++i) {
    int64_t& sum = terms[i].coefficient;
    if (compare_factors(terms[i - 1], terms[i]) == 0 &&
        __builtin_add_overflow(sum, std::exchange(terms[i - 1].coefficient, 0), &sum))
      overflow();
  }
  std::erase_if(terms, [](const Term& term) { return term.coefficient == 0; });
  sum_ = is_number(terms) ? Size(terms[0].coefficient).sum_ : share(std::move(terms));
}

const Atom* Size::atom() const {
  const std::vector<Term>& all = terms();
  const bool alone = all.size() == 1 && all[0].coefficient == 1 && all[0].factors.size() == 1;
  return alone ? all[0].factors[0].get() : nullptr;
}

std::strong_ordering Size::operator<=>(const Size& other) const {
  if (sum_ == other.sum_) return std::strong_ordering::equal;
  const std::vector<Term>& ours = terms();
  const std::vector<Term>& theirs = other.terms();
  if (ours.size() != theirs.size()) return ours.size() <=> theirs.size();
  for (size_t i = 0; i < ours.size(); ++i) {
    if (const auto order = ours[i].coefficient <=> theirs[i].coefficient; order != 0) return order;
    if (const auto order = compare_factors(ours[i], theirs[i]); order != 0) return order;
  }
  return std::strong_ordering::equal;
}

Size size_of(const AtomPointer& atom) { return of_term({1, {atom}}); }

Size plain_sum(const Size& a, const Size& b) {
  if (a.terms().empty()) return b;
  if (b.terms().empty()) return a;
  std::vector<Term> terms;
  terms.reserve(a.terms().size() + b.terms().size());
  terms.insert(terms.end(), a.terms().begin(), a.terms().end());
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return Size(std::move(terms));
}

Size operator+(const Size& a, const Size& b) {
  if (is_small(a.constant()) && is_small(b.constant()))
    return a.constant().value() + b.constant().value();
  return cached([](const Size& x, const Size& y) { return join_digits(plain_sum(x, y)); }, a, b);
}
Size operator-(const Size& a, const Size& b) { return a + -b; }
Size operator-(const Size& a) { return a * -1; }

Size operator*(const Size& a, const Size& b) {
  if (is_small(a.constant()) && is_small(b.constant()))
    return a.constant().value() * b.constant().value();
  if (a.constant() == 1) return b;
  return b.constant() == 1 ? a : cached(multiply, a, b);
}

Size floor_div(const Size& a, const Size& b) {
  return cached([](const Size& x, const Size& y) { return divide_any(x, y).quotient; }, a, b);
}

Size ceil_div(const Size& a, const Size& b) { return floor_div(a + b - 1, b); }

Size mod(const Size& a, const Size& b) {
  return cached([](const Size& x, const Size& y) { return divide_any(x, y).rest; }, a, b);
}

Size min(const Size& a, const Size& b) {
  if (provably_le(a, b)) return a;
  if (provably_le(b, a)) return b;
  return a < b ? make_atom(Kind::min, a, b) : make_atom(Kind::min, b, a);
}

Size max(const Size& a, const Size& b) {
  if (provably_le(a, b)) return b;
  if (provably_le(b, a)) return a;
  return a < b ? make_atom(Kind::max, a, b) : make_atom(Kind::max, b, a);
}

}  // namespace tinyfuse
