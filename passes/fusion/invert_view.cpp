// Inverts a view's index map: guesses by reading positions as digits, then proves by substitution.
#include "passes/fusion/invert_view.h"

#include <algorithm>

namespace tinyfuse {
namespace {

// One term of a map: scale * (variable // unit % something).
struct Digit {
  Size scale;
  int axis;
  Size unit;
};

std::optional<Digit> digit_of(Size::Term term, const Index& axes) {
  for (size_t i = 0; i < term.factors.size(); ++i) {
    Size inner = size_of(term.factors[i]);
    Size unit = 1;
    if (inner.atom()->kind == Atom::Kind::mod) inner = Size(inner.atom()->left);
    if (inner.atom() != nullptr && inner.atom()->kind == Atom::Kind::floor_div) {
      unit = inner.atom()->right;
      inner = Size(inner.atom()->left);
    }
    const auto axis = std::find(axes.begin(), axes.end(), inner);
    if (axis == axes.end()) continue;
    term.factors.erase(term.factors.begin() + static_cast<int>(i));
    return Digit{Size({term}), static_cast<int>(axis - axes.begin()), unit};
  }
  return std::nullopt;
}

// Solves map = given for the view's axes, largest scale first.
Index solve(const Index& map, const Index& given, const Index& axes) {
  Index solution(axes.size());
  for (size_t i = 0; i < map.size(); ++i) {
    std::vector<Digit> digits;
    Size rest = given[i];
    for (const Size::Term& term : map[i].terms()) {
      if (const auto digit = digit_of(term, axes)) {
        digits.push_back(*digit);
      } else {
        rest = rest - Size({term});
      }
    }
    std::sort(digits.begin(), digits.end(), [](const Digit& a, const Digit& b) {
      return range_of(a.scale).max > range_of(b.scale).max;
    });
    for (const Digit& digit : digits) {
      solution[digit.axis] = solution[digit.axis] + floor_div(rest, digit.scale) * digit.unit;
      rest = mod(rest, digit.scale);
    }
  }
  return solution;
}

// Whether c is negative is the same question for c // n, which may have lost its low digits. And
// x // n >= 3 is x >= 3 n.
Size tidy_condition(Size condition) {
  int64_t largest = 1;
  for (const Size::Term& term : condition.terms()) {
    if (!term.factors.empty()) largest = std::max(largest, std::abs(term.coefficient));
  }
  const auto others = [](const Size& size) {
    return std::count_if(size.terms().begin(), size.terms().end(),
                         [](const Size::Term& term) { return !term.factors.empty(); });
  };
  if (const Size coarse = floor_div(condition, largest); others(coarse) < others(condition))
    condition = coarse;
  if (others(condition) != 1) return condition;
  const Size::Term& term = condition.terms().front();
  const Atom& atom = *term.factors.front();
  if (term.factors.size() != 1 || std::abs(term.coefficient) != 1 ||
      atom.kind != Atom::Kind::floor_div || !(atom.right.constant() > 0))
    return condition;
  const Size rest = condition - Size({term});
  return term.coefficient > 0 ? atom.left + rest * atom.right
                              : (rest + 1) * atom.right - 1 - atom.left;
}

}  // namespace

std::vector<Size> tidy_guard(const std::vector<Size>& guard) {
  std::vector<Size> tidy;
  for (const Size& given : guard) {
    const Size condition = tidy_condition(given);
    if (implies(tidy, condition)) continue;
    std::erase_if(tidy, [&](const Size& other) { return provably_le(condition, other); });
    tidy.push_back(condition);
  }
  return tidy;
}

bool implies(const std::vector<Size>& guard, const Size& condition) {
  return provably_le(0, condition) ||
         std::any_of(guard.begin(), guard.end(),
                     [&](const Size& known) { return provably_le(known, condition); });
}

std::optional<Placement> invert_view(const Node& view, const Shape& source_shape,
                                     const Placement& source) {
  const Index axes = identity_index(view.shape());
  // Axis by axis keeps the guard simple. A general reshape only shows in the flat offsets. A view
  // that steps over elements is met only where its map comes out at the source's position.
  for (const auto& [flat, steps] : {std::pair{false, false}, {true, false}, {false, true}}) {
    const auto seen = [&, flat = flat](const Index& index) {
      return flat ? Index{flatten(index, source_shape)} : index;
    };
    const Index map = seen(view.map);
    const Index wanted = seen(source.index);
    Placement placement{solve(map, wanted, axes), source.guard};
    const Index met = apply_map(map, placement.index);
    if (solve(map, map, axes) != axes || (met != wanted && !steps)) continue;
    for (size_t i = 0; i < met.size(); ++i) {
      for (const Size& condition : {met[i] - wanted[i], wanted[i] - met[i]}) {
        if (!provably_le(0, condition)) placement.guard.push_back(condition);
      }
    }
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      for (const Size& condition :
           {placement.index[axis], view.shape()[axis] - 1 - placement.index[axis]}) {
        if (axes[axis] != 0 && !provably_le(0, condition)) placement.guard.push_back(condition);
      }
    }
    return placement;
  }
  return std::nullopt;
}

}  // namespace tinyfuse
