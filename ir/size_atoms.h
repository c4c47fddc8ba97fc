// What the files that implement ir/size.h share.
#pragma once

#include "ir/size.h"

namespace tinyfuse {

using AtomPointer = std::shared_ptr<const Atom>;

// An operation that no rule removes, with its text and its range worked out.
Size make_atom(Atom::Kind kind, const Size& left, const Size& right);

// The largest number that `size` is known to be a multiple of; 0 for zero.
int64_t multiple_of(const Size& size);

// Rounds down, and gives 0 for a divisor of 0.
constexpr int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) return 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

}  // namespace tinyfuse
