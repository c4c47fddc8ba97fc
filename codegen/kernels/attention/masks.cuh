// Reads the masks and biases that attention on tensor cores takes from tensors, a tile at a time.
#pragma once

#include "attention/softmax.cuh"
#include "base/ptx_copy.cuh"

// A padding mask is the same for all queries. `keeps(head, key)` reads it, and `score` leaves it
// out.
template <class Kernel>
constexpr bool kHasPadding = requires(const Kernel kernel) {
  kernel.keeps(0, 0);
};

template <class Kernel, class Index>
DEVICE bool is_padding(const Kernel& kernel, Index matrix, int key) {
  if constexpr (kHasPadding<Kernel>) return !kernel.keeps(matrix, key);
  return false;
}

// Cuts the padding off the two ends of a range. Gives the first key from which on there is none,
// or else the end. A whole warp calls it.
template <class Kernel, class Index>
DEVICE int trim_padding(const Kernel& kernel, Index matrix, KeyRange& keys) {
  KeyRange kept{keys.end, keys.begin};
  int count = 0;
  // With no branch between them, eight loads are on their way at once.
#pragma unroll 1
  for (int first = keys.begin; first < keys.end; first += 8 * 32) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int key = first + 32 * i + threadIdx.x % 32;
      const bool is_kept = kernel.keeps(matrix, min(key, keys.end - 1)) & (key < keys.end);
      kept = {is_kept ? min(kept.begin, key) : kept.begin, is_kept ? key + 1 : kept.end};
      count += is_kept;
    }
  }
  const int begin = merge_lanes<32>(kept.begin, [](int a, int b) { return min(a, b); });
  const int end = merge_lanes<32>(kept.end, [](int a, int b) { return max(a, b); });
  const bool has_gaps = merge_lanes<32>(count, Add()) != end - begin;
  // The shuffles tell the compiler that all lanes agree.
  keys = {__shfl_sync(~0u, min(begin, end), 0), __shfl_sync(~0u, end, 0)};
  return __shfl_sync(~0u, has_gaps ? end : begin, 0);
}

// Which of a thread's keys in a tile are padding: a bit for each, two of every eight keys.
template <class Kernel>
struct Padding {
  static constexpr int kOwn = Kernel::kTileKeys / 4;
  u32 bits = 0;

  // Each of the eight lanes that have the same keys reads an eighth of them, but for those that are
  // known to be `kept`, and those past them.
  template <class Index>
  DEVICE Padding(const Kernel& kernel, Index matrix, int first_key, KeyRange kept) {
    if constexpr (kHasPadding<Kernel>) {
      if (first_key >= kept.begin && first_key + Kernel::kTileKeys <= kept.end) return;
#pragma unroll
      for (int first = 0; first < kOwn; first += 8) {
        const int i = first + threadIdx.x % 32 / 4;
        const int key = first_key + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        if (i < kOwn && !kept.holds(key) && (key >= kept.end || is_padding(kernel, matrix, key)))
          bits |= 1u << i;
      }
      bits = merge_lanes<32, 4>(bits, [](u32 a, u32 b) { return a | b; });
    }
  }

  DEVICE bool has(int i) const { return bits >> i & 1; }
  DEVICE bool is_any() const { return kHasPadding<Kernel> && __any_sync(~0u, bits != 0); }
  DEVICE bool is_all() const {
    return kHasPadding<Kernel> && !__any_sync(~0u, bits != ~0u >> (32 - kOwn));
  }
};

// A bias is any tensor that the scores read along the keys. Here, the template hands its values to
// `biased_score`. A warp copies those for 16 queries and its next keys while it works on the last.
template <class Kernel, class T>
struct BiasTile {
  static constexpr int kPerPacket = 16 / sizeof(T);
  static constexpr int kPackets = Kernel::kTileKeys / kPerPacket;
  static constexpr int kRows = Kernel::kBiasRows;  // 1 if all queries have the same
  // The further packet puts eight rows in different banks.
  alignas(16) T rows[kRows][Kernel::kTileKeys + kPerPacket];

  template <class Index>
  DEVICE void start_fill(const Kernel& kernel, const T* bias, Index matrix, Index first_query,
                         int first_key) {
#pragma unroll
    for (int first = 0; first < kRows * kPackets; first += 32) {
      const int row = (first + threadIdx.x % 32) / kPackets;
      const int column = (first + threadIdx.x % 32) % kPackets * kPerPacket;
      if (row >= kRows) break;
      const Index query = min(first_query + row, kernel.queries() - 1);
      const bool in_bounds = first_key + column < kernel.keys();
      copy_async(&rows[row][column],
                 bias + kernel.bias_start(matrix, query) + (in_bounds ? first_key + column : 0),
                 in_bounds);
    }
    copy_commit();
  }

  // For this thread's query in that half, at its two keys from `offset` on.
  DEVICE Vector<T, 2> pair(int half, int offset) const {
    return load<2>(&rows[(threadIdx.x % 32 / 4 + 8 * half) % kRows][threadIdx.x % 4 * 2 + offset]);
  }
};

// What stands in for it where there is none.
struct NoBias {};

template <class Kernel>
struct BiasTile<Kernel, NoBias> {};
