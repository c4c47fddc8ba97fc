// Defines Size, an integer expression over bounded variables, for tensor sizes and index maps.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tinyfuse {

struct Atom;

// Bounds, both included. They saturate at plus and minus kUnbounded.
struct Range {
  int64_t min;
  int64_t max;
};
inline constexpr int64_t kUnbounded = int64_t{1} << 62;

// The bound of a symbol that declares none.
inline constexpr int64_t kLargestSize = int64_t{1} << 40;

// A sum of products of atoms, always in a normal form, so == is a cheap proof of equality.
// Copies share their terms. Variables are told apart by name alone. Names that begin with '$' are
// the compiler's own.
class Size {
 public:
  struct Term {
    int64_t coefficient;
    std::vector<std::shared_ptr<const Atom>> factors;  // sorted; none in the constant term
  };

  Size(int64_t value = 0);  // NOLINT(google-explicit-constructor): a number is a size
  explicit Size(std::vector<Term> terms);

  // A size that is known at run time, such as `tokens`.
  static Size symbol(const std::string& name, int64_t min = 0, int64_t max = kLargestSize);
  // A position along an axis: one of 0, step, 2 * step, ... up to extent - step.
  static Size index(const std::string& name, const Size& extent, int64_t step = 1);

  const std::vector<Term>& terms() const { return sum_ ? sum_->terms : kNoTerms; }  // none for zero
  uint64_t hash() const { return sum_ ? sum_->hash : 0; }  // of its variables' bounds too
  std::optional<int64_t> constant() const { return sum_ ? sum_->constant : 0; }
  const Atom* atom() const;  // null unless the whole expression is one atom

  bool operator==(const Size& other) const { return (*this <=> other) == 0; }
  std::strong_ordering operator<=>(const Size& other) const;  // structural, for sorting

 private:
  struct Sum {
    std::vector<Term> terms;
    uint64_t hash;
    std::optional<int64_t> constant;
  };
  static std::shared_ptr<const Sum> share(std::vector<Term> terms);
  static inline const std::vector<Term> kNoTerms;

  std::shared_ptr<const Sum> sum_;
};

// A factor that cannot be multiplied out.
struct Atom {
  enum class Kind { symbol, index, floor_div, mod, min, max };
  Kind kind;
  std::string text;  // a variable's name, or the operation as it is printed
  Size left;         // an index keeps its extent here
  Size right;
  Range range;
  int64_t multiple = 1;  // every value is a multiple of this
  uint64_t hash = 0;     // of all the above

  bool is_variable() const { return kind == Kind::symbol || kind == Kind::index; }
};

// These throw an Error if a coefficient overflows. Division rounds down, and by zero it gives 0.
// But a divisor that cannot be negative is simplified as if it were positive, so n // n is 1.
Size operator+(const Size& a, const Size& b);
Size operator-(const Size& a, const Size& b);
Size operator-(const Size& a);
Size operator*(const Size& a, const Size& b);
Size floor_div(const Size& a, const Size& b);
Size ceil_div(const Size& a, const Size& b);
Size mod(const Size& a, const Size& b);
Size min(const Size& a, const Size& b);
Size max(const Size& a, const Size& b);
Size size_of(const std::shared_ptr<const Atom>& atom);

// Range analysis. A false answer means "not proved".
Range range_of(const Size& size);
bool provably_le(const Size& a, const Size& b);
bool provably_multiple(const Size& size, int64_t of);

using Substitution = std::map<std::string, Size>;
using Bindings = std::map<std::string, int64_t>;

// Replaces variables, all at once, and simplifies with the bounds of what replaces them.
Size substitute(const Size& size, const Substitution& replacements);
int64_t evaluate(const Size& size, const Bindings& values);  // throws if a variable is unbound

std::map<std::string, Size> variables_of(const Size& size);
bool depends_on(const Size& size, const std::string& variable);
// The s for which size = s * variable + rest, where neither s nor rest holds the variable.
std::optional<Size> stride_of(const Size& size, const std::string& variable);

// Prints with + - * // % min() max(), which parse_size reads back.
std::string to_string(const Size& size);
Size parse_size(std::string_view text, const std::function<Size(const std::string&)>& variable);

}  // namespace tinyfuse
