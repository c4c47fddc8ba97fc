// Declares what the files that implement ir/size/size.h share.
#pragma once

#include "ir/size/size.h"

namespace tinyfuse {

using AtomPointer = std::shared_ptr<const Atom>;

// An operation that no rule removes, with its text and its range worked out.
Size make_atom(Atom::Kind kind, const Size& left, const Size& right);

// a + b and a proof that 0 <= size, for the rules themselves to use. Unlike operator+ and
// provably_le they never divide: if dividing and proving called each other, nested remainders
// would take exponential time.
Size plain_sum(const Size& a, const Size& b);
bool provably_nonnegative(const Size& size);

// The largest number that `size` is known to be a multiple of; 0 for zero.
int64_t multiple_of(const Size& size);

constexpr uint64_t mix_hash(uint64_t hash, uint64_t word) {
  const uint64_t mixed = (hash ^ word) * 0x9e3779b97f4a7c15;
  return mixed ^ mixed >> 29;
}

// Rounds down, and gives 0 for a divisor of 0.
constexpr int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) return 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

}  // namespace tinyfuse
