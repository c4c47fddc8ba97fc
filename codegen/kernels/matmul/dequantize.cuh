// Converts 8-bit weights to the 16-bit operands of tensor cores. A conversion instruction would be
// slower than memory, so the bits go into a float's mantissa, and what that adds is subtracted.
#pragma once

#include "base/ptx_mma.cuh"

// Bytes 2 * pair and the next of a word. 0x6400 is 1024, whose last place is 1.
DEVICE u32 dequantize_pair(u32 bytes, int pair, f16) {
  const u32 shifted = __byte_perm(bytes ^ 0x80808080, 0x64, pair == 0 ? 0x4140 : 0x4342);
  return subtract_pairs(shifted, 0x64806480, f16{});
}

// Here only 7 bits fit, beside 0x4300, which is 128. The sign bit makes that 256 instead.
DEVICE u32 dequantize_pair(u32 bytes, int pair, bf16) {
  const u32 spread = __byte_perm(bytes, 0x43, pair == 0 ? 0x4140 : 0x4342);
  return subtract_pairs(spread & 0xff7fff7f, spread & 0xff80ff80, bf16{});
}

// The first or second half of a packet. The last two arguments are the types from and to.
template <class T>
DEVICE Packet dequantize(const Packet& bytes, int half, i8, T) {
  Packet wide;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    wide.words[i] = dequantize_pair(bytes.words[2 * half + i / 2], i % 2, T{});
  return wide;
}
