// Widens a function from one element to a few adjacent ones.
#pragma once

#include "ir/plan/kernel.h"

namespace tinyfuse {

// The lanes that fill a 16-byte packet of the widest type that the function moves along `variable`.
int packet_lanes(const Function& function, const std::string& variable, bool stores_only = false);

// The largest power of two up to `most` that is known to divide `extent`.
int dividing_width(const Size& extent, int most);

// Makes `variable` the first of `width` lanes, all below `extent`. Marks the loop that each value
// changes in, and the loads and stores that can move all lanes at once.
void vectorise(Function& function, const std::string& variable, const Size& extent, int width);

// Gives a row function `width` adjacent rows at once. That must divide `rows`.
void vectorise_rows(Function& function, const Size& rows, int width);

inline bool is_access(const Instruction& instruction) {
  return instruction.code == Opcode::load || instruction.code == Opcode::store;
}

// In a vectorised function, turns the selects of a concat of loads into one load after another,
// each of which keeps the last one's vector outside its own part. They then share their registers.
void chain_loads(Function& function);

}  // namespace tinyfuse
