// Finds the range of a size, by numeric bounds for each atom and a prover that works with symbols.
#include <algorithm>
#include <numeric>

#include "ir/size/size_atoms.h"
#include "ir/size/size_cache.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using Kind = Atom::Kind;

constexpr size_t kLongestAtom = 1 << 14;  // characters

int64_t saturating_product(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) return (a < 0) != (b < 0) ? -kUnbounded : kUnbounded;
  return std::clamp(product, -kUnbounded, kUnbounded);
}

// `beyond` is the saturated bound on this side, which stays saturated.
int64_t bound_sum(int64_t a, int64_t b, int64_t beyond) {
  int64_t sum = 0;
  if (a == beyond || b == beyond || __builtin_add_overflow(a, b, &sum)) return beyond;
  return std::clamp(sum, -kUnbounded, kUnbounded);
}

Range range_product(const Range& a, const Range& b) {
  const auto corners = {saturating_product(a.min, b.min), saturating_product(a.min, b.max),
                        saturating_product(a.max, b.min), saturating_product(a.max, b.max)};
  return {std::min(corners), std::max(corners)};
}

Range range_of_operation(Kind kind, const Range& a, const Range& b) {
  if (kind == Kind::min) return {std::min(a.min, b.min), std::min(a.max, b.max)};
  if (kind == Kind::max) return {std::max(a.min, b.min), std::max(a.max, b.max)};
  if (b.min < 0) return {-kUnbounded, kUnbounded};
  const int64_t least = std::max<int64_t>(b.min, 1);
  const int64_t most = std::max<int64_t>(b.max, 1);
  if (kind == Kind::mod) return {0, a.min >= 0 ? std::min(a.max, most - 1) : most - 1};
  return {a.min == -kUnbounded ? a.min : floor_divide(a.min, a.min < 0 ? least : most),
          a.max == kUnbounded ? a.max : floor_divide(a.max, a.max < 0 ? most : least)};
}

// size = scale * atom + rest, where the rest does not have the atom as a factor.
struct Linear {
  Size scale;
  Size rest;
};

Linear split_on(const Size& size, const Atom& atom) {
  std::vector<Size::Term> scale;
  std::vector<Size::Term> rest;
  for (Size::Term term : size.terms()) {
    const auto found =
        std::find_if(term.factors.begin(), term.factors.end(),
                     [&](const AtomPointer& factor) { return factor->text == atom.text; });
    const bool has_atom = found != term.factors.end();
    if (has_atom) term.factors.erase(found);
    (has_atom ? scale : rest).push_back(std::move(term));
  }
  return {Size(std::move(scale)), Size(std::move(rest))};
}

// Proves that an expression is not negative by replacing its atoms, outermost first, with the
// bound that makes it smallest. So i < n is proved from the extent of i, whatever n is.
class Prover {
 public:
  bool nonnegative(const Size& size) {
    const Range range = range_of(size);
    if (range.min >= 0) return true;
    if (range.max < 0 || --steps_left_ < 0) return false;
    const Atom& atom = outermost(size);
    const Linear parts = split_on(size, atom);
    if (nonnegative(parts.scale)) return at_bound(atom, parts, true);
    return nonnegative(-parts.scale) && at_bound(atom, parts, false);
  }

 private:
  static const Atom& outermost(const Size& size) {
    const auto depth = [](const Atom& atom) {
      return atom.is_variable() ? size_t{atom.kind == Kind::index} : atom.text.size();
    };
    const Atom* best = size.terms().front().factors.front().get();
    for (const Size::Term& term : size.terms()) {
      for (const AtomPointer& factor : term.factors) {
        if (depth(*factor) > depth(*best)) best = factor.get();
      }
    }
    return *best;
  }

  bool at_bound(const Atom& atom, const Linear& parts, bool lowest) {
    const auto holds_at = [&](const Size& value) {
      return fits(parts.scale, value) && nonnegative(plain_sum(parts.scale * value, parts.rest));
    };
    if (atom.kind == Kind::min || atom.kind == Kind::max) {
      const bool needs_both = lowest == (atom.kind == Kind::min);
      return needs_both ? holds_at(atom.left) && holds_at(atom.right)
                        : holds_at(atom.left) || holds_at(atom.right);
    }
    if (atom.kind == Kind::index && !lowest) return holds_at(plain_sum(atom.left, -atom.multiple));
    if (!atom.is_variable() && range_of(atom.right).min >= 0) {
      if (atom.kind == Kind::mod && !lowest && holds_at(plain_sum(atom.right, -atom.multiple)))
        return true;
      if (atom.kind == Kind::floor_div && quotient_bounded(atom, parts, lowest)) return true;
    }
    const int64_t bound = lowest ? atom.range.min : atom.range.max;
    return bound > -kUnbounded && bound < kUnbounded && holds_at(bound);
  }

  // With q = x // d: q >= n exactly when x >= n d, and q <= n exactly when x < (n + 1) d.
  bool quotient_bounded(const Atom& quotient, const Linear& parts, bool lowest) {
    const Size& x = quotient.left;
    const Size& d = quotient.right;
    if (!fits(parts.rest, d) || !fits(parts.scale, x) || !fits(parts.scale, d)) return false;
    // For a scale of 1 or -1 the bounds on x are exact, and otherwise they are merely safe.
    const Size least = plain_sum(x, plain_sum(1, -d));
    const bool is_unit = parts.scale == 1 || parts.scale == -1;
    const Size& bound = lowest == is_unit ? x : least;
    return nonnegative(plain_sum(parts.scale * bound, parts.rest * d));
  }

  // Whether a product is safe from overflow. A proof that would need more is given up.
  static bool fits(const Size& a, const Size& b) {
    for (const Size::Term& left : a.terms()) {
      for (const Size::Term& right : b.terms()) {
        if (std::abs(saturating_product(left.coefficient, right.coefficient)) >= kUnbounded / 64)
          return false;
      }
    }
    return true;
  }

  int steps_left_ = 100;
};

std::string operand_text(const Size& size) {
  const Atom* atom = size.atom();
  const bool bare = size.constant() >= 0 ||
                    (atom != nullptr && atom->kind != Kind::floor_div && atom->kind != Kind::mod);
  return bare ? to_string(size) : "(" + to_string(size) + ")";
}

Size size_of_new(Atom atom) {
  atom.hash = std::hash<std::string>()(atom.text);
  for (const int64_t bound : {atom.range.min, atom.range.max, atom.multiple})
    atom.hash = mix_hash(atom.hash, bound);
  atom.hash = mix_hash(mix_hash(atom.hash, atom.left.hash()), atom.right.hash());
  return size_of(std::make_shared<Atom>(std::move(atom)));
}

}  // namespace

Size Size::symbol(const std::string& name, int64_t min, int64_t max) {
  return size_of_new({Kind::symbol, name, 0, 0, {min, max}});
}

Size Size::index(const std::string& name, const Size& extent, int64_t step) {
  if (extent == step) return 0;
  const int64_t most = range_of(extent).max;
  const Range range{0, most == kUnbounded ? most : std::max<int64_t>(most - step, 0)};
  return size_of_new({Kind::index, name, extent, 0, range, step});
}

Size make_atom(Kind kind, const Size& left, const Size& right) {
  Atom atom{kind, "", left, right, range_of_operation(kind, range_of(left), range_of(right))};
  if (atom.range.min == atom.range.max && range_of(right).min > 0) return atom.range.min;
  if (kind == Kind::min || kind == Kind::max) {
    atom.text =
        (kind == Kind::min ? "min(" : "max(") + to_string(left) + ", " + to_string(right) + ")";
  } else {
    atom.text = operand_text(left) + (kind == Kind::mod ? " % " : " // ") + operand_text(right);
  }
  // Each reshape of a transpose may double an index map, so its length needs a limit.
  if (atom.text.size() > kLongestAtom)
    fail("an index expression is too long. Use fewer reshapes and transposes in a row.");
  if (kind != Kind::floor_div) atom.multiple = std::gcd(multiple_of(left), multiple_of(right));
  return size_of_new(std::move(atom));
}

int64_t multiple_of(const Size& size) {
  int64_t multiple = 0;
  for (const Size::Term& term : size.terms()) {
    int64_t product = term.coefficient;
    for (const AtomPointer& factor : term.factors) {
      if (int64_t larger = 0; !__builtin_mul_overflow(product, factor->multiple, &larger))
        product = larger;
    }
    multiple = std::gcd(multiple, product);
  }
  return multiple;
}

Range range_of(const Size& size) {
  Range sum{0, 0};
  for (const Size::Term& term : size.terms()) {
    Range product{term.coefficient, term.coefficient};
    for (const AtomPointer& factor : term.factors) product = range_product(product, factor->range);
    sum = {bound_sum(sum.min, product.min, -kUnbounded),
           bound_sum(sum.max, product.max, kUnbounded)};
  }
  return sum;
}

bool provably_nonnegative(const Size& size) { return Prover().nonnegative(size); }

bool provably_le(const Size& a, const Size& b) {
  const auto prove = [](const Size& x, const Size& y) { return Size(provably_nonnegative(y - x)); };
  return !cached(prove, a, b).terms().empty();
}

bool provably_multiple(const Size& size, int64_t of) { return multiple_of(size) % of == 0; }

std::optional<Size> stride_of(const Size& size, const std::string& variable) {
  const Linear parts = split_on(size, Atom{Kind::symbol, variable});
  if (depends_on(parts.scale, variable) || depends_on(parts.rest, variable)) return std::nullopt;
  return parts.scale;
}

}  // namespace tinyfuse
