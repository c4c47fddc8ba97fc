// The algebra of sizes: the rules that index maps rely on, and random expressions against brute
// force.
#include <algorithm>
#include <cmath>
#include <random>

#include "ir/shape.h"
#include "tests/testing.h"

namespace tinyfuse {
namespace {

using testing::contains;
using testing::error_of;

// Symbols m and n, a position i below n, and a position j below 12 in steps of 4.
Size variable(const std::string& name) {
  if (name == "m") return Size::symbol("m", 0, 3);
  if (name == "n") return Size::symbol("n", 1, 4);
  if (name == "i") return Size::index("i", variable("n"));
  return name == "j" ? Size::index("j", 12, 4) : Size::symbol(name);
}

std::vector<Bindings> every_point() {
  std::vector<Bindings> points;
  for (int64_t m = 0; m <= 3; ++m) {
    for (int64_t n = 1; n <= 4; ++n) {
      for (int64_t i = 0; i < n; ++i) {
        for (int64_t j = 0; j < 12; j += 4)
          points.push_back({{"m", m}, {"n", n}, {"i", i}, {"j", j}});
      }
    }
  }
  return points;
}

Size size(const std::string& text) { return parse_size(text, variable); }
std::string simplified(const std::string& text) { return to_string(size(text)); }

TEST_CASE("equal sizes have one normal form") {
  CHECK(size("(m + n) * (m - n)") == size("m * m - n * n"));
  CHECK(size("min(a, b)") == size("min(b, a)"));
  CHECK(simplified("(4 * n + 2) // 2") == "2 * n + 1");
  CHECK(simplified("(m * n + i) // n") == "m");
  CHECK(simplified("(m * n + i) % n") == "i");
  CHECK(simplified("a // 6 * 6 + a % 6") == "a");
  CHECK(simplified("a // 2 // 3") == "a // 6");
  CHECK(simplified("(j + m) // 8") == "j // 8");
  CHECK(simplified("min(i, n)") == "i");
  CHECK(simplified("-7 // 2") == "-4");
  CHECK(simplified("-7 % 2") == "1");
  CHECK(simplified("a // 0") == "0");
}

TEST_CASE("the prover reasons with symbols, and proves nothing false") {
  CHECK(provably_le(size("i + 1"), size("n")));
  CHECK_FALSE(provably_le(size("i + 2"), size("n")));
  CHECK(provably_le(size("a // 8 * 8"), size("a")));
  CHECK(provably_le(size("a"), ceil_div(size("a"), 8) * 8));
  CHECK_FALSE(provably_le(size("a"), size("a * b")));
  CHECK(provably_multiple(size("j + 8 * a"), 4));
  CHECK_FALSE(provably_multiple(size("j"), 8));
}

TEST_CASE("a reshape and its inverse cancel") {
  const Shape shape{size("a"), size("n"), 6};
  const Index index = identity_index(shape);
  CHECK(unflatten(flatten(index, shape), shape) == index);
  const Size offset = Size::index("offset", element_count(shape));
  CHECK(flatten(unflatten(offset, shape), shape) == offset);
}

TEST_CASE("bad and oversized sizes are errors") {
  CHECK(contains(error_of([] { size("2 * (n"); }), "expected \")\" at character 7"));
  CHECK(contains(error_of([] { size("n / 2"); }), "expected an operator"));
  CHECK(contains(error_of([] { size(std::string(1000, '(')); }), "less nesting"));
  CHECK(contains(error_of([] { size("4000000000 * 4000000000"); }), "too large"));
  CHECK(contains(error_of([] { evaluate(size("a * a"), {{"a", kLargestSize}}); }), "too large"));
  CHECK(contains(error_of([] { evaluate(size("a"), {}); }), "\"a\" has no value"));
  CHECK(range_of(size("a * a")).max == kUnbounded);
  const auto shuffle_often = [] {
    Size at = Size::index("at", 60);
    for (int turn = 0; turn < 100; ++turn) at = mod(at, 6) * 10 + floor_div(at, 6);
  };
  CHECK(contains(error_of(shuffle_often), "too long"));
}

// An expression, with the value that plain arithmetic gives it at each point.
struct Sample {
  Size size;
  std::string text;
  std::vector<int64_t> values;
};

class Sampler {
 public:
  Sampler(uint64_t seed, const std::vector<Bindings>& points) : random_(seed), points_(points) {}

  Sample expression(int depth) {
    if (depth == 0 || random_() % 8 == 0) return leaf();
    const Sample a = expression(depth - 1);
    const std::string op = pick({"+", "+", "-", "*", "*", "//", "//", "%", "%", "min", "max"});
    const bool divides = op == "//" || op == "%";
    const auto operand = [&] {
      return expression(op == "*" || divides ? static_cast<int>(random_() % 2) : depth - 1);
    };
    Sample b = operand();
    // The rules take it that a divisor is not 0.
    while (divides && std::count(b.values.begin(), b.values.end(), 0) != 0) b = operand();
    Sample result;
    result.text = op[0] == 'm' ? fmt::format("{}({}, {})", op, a.text, b.text)
                               : fmt::format("({} {} {})", a.text, op, b.text);
    result.size = size(result.text);
    for (size_t k = 0; k < points_.size(); ++k)
      result.values.push_back(apply(op, a.values[k], b.values[k]));
    return result;
  }

 private:
  static int64_t apply(const std::string& op, int64_t a, int64_t b) {
    if (op == "+") return a + b;
    if (op == "-") return a - b;
    if (op == "*") return a * b;
    if (op == "min") return std::min(a, b);
    if (op == "max") return std::max(a, b);
    const auto quotient =
        static_cast<int64_t>(std::floor(static_cast<double>(a) / static_cast<double>(b)));
    return op == "//" ? quotient : a - quotient * b;
  }

  std::string pick(std::initializer_list<const char*> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  Sample leaf() {
    const bool is_number = random_() % 5 < 2;
    Sample sample;
    sample.text = is_number ? pick({"-3", "-1", "0", "1", "2", "2", "3", "4", "4", "6", "8"})
                            : pick({"m", "n", "n", "i", "j"});
    sample.size = size(sample.text);
    for (const Bindings& point : points_)
      sample.values.push_back(is_number ? std::stoll(sample.text) : point.at(sample.text));
    return sample;
  }

  std::mt19937_64 random_;
  const std::vector<Bindings>& points_;
};

// The first claim about `a` that fails at some point, or nothing.
std::string false_claim(const Sample& a, const Sample& b, const std::vector<Bindings>& points) {
  if (size(to_string(a.size)) != a.size) return "it reads back as " + simplified(to_string(a.size));
  const Range range = range_of(a.size);
  const bool below = provably_le(a.size, b.size);
  const bool multiple = provably_multiple(a.size, 4);
  const std::optional<Size> stride = stride_of(a.size, "m");
  const Size replaced = substitute(a.size, {{"m", b.size}, {"j", size("4 * (m % 3)")}});
  for (size_t k = 0; k < points.size(); ++k) {
    const int64_t value = a.values[k];
    Bindings moved = points[k];
    if (evaluate(a.size, moved) != value) return "it simplifies to " + to_string(a.size);
    if (value < range.min || value > range.max) return "its range";
    if (below && value > b.values[k]) return "it is at most " + b.text;
    if (multiple && value % 4 != 0) return "it is a multiple of 4";
    moved["m"] = 0;
    if (stride && value != evaluate(a.size, moved) + evaluate(*stride, moved) * points[k].at("m"))
      return "its stride is " + to_string(*stride);
    moved["m"] = b.values[k];
    moved["j"] = 4 * (points[k].at("m") % 3);
    const bool in_bounds = b.values[k] >= 0 && b.values[k] <= 3;
    if (in_bounds && evaluate(replaced, points[k]) != evaluate(a.size, moved))
      return fmt::format("with m = {} it is {}", b.text, to_string(replaced));
  }
  return "";
}

TEST_CASE("random expressions agree with brute force") {
  const std::vector<Bindings> points = every_point();
  int proofs = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    Sampler sampler(seed, points);
    const Sample a = sampler.expression(2 + static_cast<int>(seed % 3));
    const Sample b = sampler.expression(2);
    const std::string claim = false_claim(a, b, points);
    CHECK_MESSAGE(claim.empty(), "seed ", seed, ", ", a.text, ": ", claim);
    // Those that ranges alone do not give.
    if (range_of(b.size - a.size).min < 0 && provably_le(a.size, b.size)) ++proofs;
  }
  CHECK(proofs > 5);
}

}  // namespace
}  // namespace tinyfuse
