// Wraps mma.sync, the warp-wide tensor-core product of sm_80 and later.
#pragma once

#include "base/ptx.cuh"

#ifdef __CUDACC__
// sums[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and k = 2 * (lane % 4), a lane holds
//   a: row g at k, k + 1; row g + 8 there; row g at k + 8, k + 9; row g + 8 there
//   b: column g at k, k + 1; and at k + 8, k + 9
//   sums: row g at columns k, k + 1; row g + 8 there
// The last argument picks the type.
#define DEFINE_MMA(T)                                                        \
  DEVICE void mma(float(&sums)[4], const u32(&a)[4], const u32(&b)[2], T) {  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T                   \
        ".f32 "                                                              \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])         \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); \
  }

DEFINE_MMA(f16)

DEFINE_MMA(bf16)

// Each 16 bits of an operand hold two values here, so that K is 32.
DEVICE void mma(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2], f8) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1204
#error "FP8 products on this card need NVRTC 12.4. Install that, or disable the pass fp8_products."
#endif
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// (bits & mask) | others, as one instruction. Given two constants, the compiler makes it two.
DEVICE u32 mask_and_set(u32 bits, u32 mask, u32 others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

// a - b, for two pairs of 16-bit values.
DEVICE u32 subtract_pairs(u32 a, u32 b, f16) {
  asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 subtract_pairs(u32 a, u32 b, bf16) {
  constexpr u32 kMinusOnes = 0xbf80bf80;
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(kMinusOnes));
  return a;
}

DEVICE u32 multiply_pairs(u32 a, u32 b, f16) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 multiply_pairs(u32 a, u32 b, bf16) {
  constexpr u32 kMinusZeros = 0x80008000;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(kMinusZeros));
  return a;
}
#endif
