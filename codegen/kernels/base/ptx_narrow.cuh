// Widens FP8 to f16, which is exact. Cards before sm_89 have no instruction for it, so they run the
// plain C++, and so does the simulator.
#pragma once

#include "base/ptx_mma.cuh"

// Bytes 2 * pair and the next of a word.
DEVICE u32 widen_pair(u32 codes, int pair, f8) {
#if OLDEST_ARCH >= 890
  u32 halves;
  unsigned short sides[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(sides[0]), "=h"(sides[1]) : "r"(codes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(sides[pair]));
  return halves;
#else
  // In f16's longer exponent these bits stand for 2^-8 of the value. Only NaN's carry into its top.
  const u32 top = __byte_perm(codes, 0, pair == 0 ? 0x1404 : 0x3424);
  const u32 size = (top & 0x7f007f00) >> 1;
  const u32 bits = (top & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
  return multiply_pairs(bits, 0x5c005c00, f16{});
#endif
}

// The eight values of two words.
DEVICE Packet widen_words(const u32* codes, f8) {
  return {widen_pair(codes[0], 0, f8{}), widen_pair(codes[0], 1, f8{}),
          widen_pair(codes[1], 0, f8{}), widen_pair(codes[1], 1, f8{})};
}
