// What the simulator keeps in a TensorMap, and the swizzle that TMA and wgmma share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "twin.h"

namespace simulator {

// Axes run innermost first. Those beyond the rank have an extent and a box of 1.
struct TensorLayout {
  static constexpr u32 kMark = 0x544d4150;

  u32 mark = kMark;
  u32 rank = 0;
  const std::byte* base = nullptr;
  u64 extents[5] = {1, 1, 1, 1, 1};
  u64 byte_strides[5] = {};
  uint16_t box[5] = {1, 1, 1, 1, 1};
  bool swizzled = false;
};
static_assert(sizeof(TensorLayout) <= sizeof(TensorMap));

// The 128-byte swizzle permutes the 16-byte pieces of a row by the row's place among eight.
inline u32 swizzle(u32 address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace simulator
