// Decodes weights that are stored in 8 or 4 bits, on their way to a matmul's main loop.
//
// Each column has its codes side by side, and then a scale and a zero point for each group of them.
// A value is (code - zero) * scale. A conversion instruction would be slower than memory, so a
// code's bits go straight into a float, and what that adds or leaves out is then put right.
#pragma once

#include "base/ptx_copy.cuh"
#include "base/ptx_mma.cuh"
#include "base/ptx_narrow.cuh"
#include "base/vector.cuh"

// Two copies of a 16-bit value.
template <class T>
DEVICE u32 twice(T value) {
  return value.bits * 0x10001u;
}

// Bytes 2 * pair and the next of a word, as integers. 0x6400 is 1024, whose last place is 1.
DEVICE u32 widen_bytes(u32 bytes, int pair, f16) {
  const u32 shifted = __byte_perm(bytes ^ 0x80808080, 0x64, pair == 0 ? 0x4140 : 0x4342);
  return subtract_pairs(shifted, 0x64806480, f16{});
}

// Here only 7 bits fit, beside 0x4300, which is 128. The sign bit makes that 256 instead.
DEVICE u32 widen_bytes(u32 bytes, int pair, bf16) {
  const u32 spread = __byte_perm(bytes, 0x43, pair == 0 ? 0x4140 : 0x4342);
  return subtract_pairs(spread & 0xff7fff7f, spread & 0xff80ff80, bf16{});
}

// A weight from `first` along K on. Its packets of 16 bytes each lie within one group.
template <class Kernel>
struct Encoded {
  using T = typename Kernel::Operand;
  using Index = typename Kernel::Index;
  static constexpr int kPerWord = 32 / Kernel::kBits;
  static constexpr int kPerPacket = 4 * kPerWord;
  static constexpr bool kIsFp8 = !kSameType<typename Kernel::Code, i8>;
  static constexpr bool kHasGroups = Kernel::kGroupLength > 0;
  static constexpr int kGroupBytes = Kernel::kColumnBytes - Kernel::kCodeBytes;  // of a column
  // It is held as whole words, since taking a loaded one apart would wait for the load at once.
  struct Group {
    Vector<u32, sizeof(T) / 2> words;
    DEVICE T scale() const { return __builtin_bit_cast(Vector<T, 2>, words)[0]; }
    DEVICE T zero() const { return __builtin_bit_cast(Vector<T, 2>, words)[1]; }
  };

  const i8* columns;
  u32 first = 0;

  DEVICE void operator+=(Index k) { first += k; }

  DEVICE const i8* at(Index column, u32 k) const {
    return columns + column * Kernel::kColumnBytes + (first + k) / (8 / Kernel::kBits);
  }

  DEVICE const Group* group_at(Index column, u32 k) const {
    const i8* groups = columns + column * Kernel::kColumnBytes + Kernel::kCodeBytes;
    return reinterpret_cast<const Group*>(groups) +
           (first + k) / (kHasGroups ? Kernel::kGroupLength : 1);
  }

  DEVICE Group group(Index column, u32 k) const {
    return kHasGroups ? *group_at(column, k) : Group{};
  }

  // Value `i` of a word, for plain threads.
  DEVICE static float value(u32 word, int i, Group group) {
    float code;
    if constexpr (Kernel::kBits == 4) {
      code = __uint_as_float(0x4b000000 | (word >> (i % 2 * 16 + i / 2 * 4) & 15)) - 0x800008p0f;
    } else if constexpr (kIsFp8) {
      const u32 top = word << (24 - 8 * i);
      code = __uint_as_float((top & 0x80000000) | (top >> 4 & 0x07f00000)) * 0x1p120f;
    } else {
      code = static_cast<int>(word << (24 - 8 * i)) >> 24;
    }
    return kHasGroups ? (code - widen(group.zero())) * widen(group.scale()) : code;
  }

  // Values 2 * i and the next of a word, in 16 bits.
  DEVICE static u32 pair(u32 word, int i, Group group) {
    constexpr bool kIsF16 = kSameType<T, f16>;
    u32 pair;
    u32 scale = twice(group.scale());
    if constexpr (Kernel::kBits == 4) {
      // The codes have 8 added, and here 1024 or 128 too. Beside 64, an f16 has room for a byte's
      // upper code where it lies, which spares a shift.
      const int up = kIsF16 ? i % 2 * 4 : 0;
      const u32 whole = !kIsF16 ? 0x43004300 : up == 0 ? 0x64006400 : 0x54005400;
      const u32 zero = subtract_pairs(twice(group.zero()), whole | 0x80008000 | 0x80008 << up, T{});
      pair = subtract_pairs(mask_and_set(word >> (4 * i - up), 0xf000f << up, whole), zero, T{});
    } else if constexpr (kIsFp8 && kIsF16) {
      pair = widen_pair(word, i, typename Kernel::Code{});
    } else if constexpr (kIsFp8) {
      // In bf16's longer exponent, these bits stand for 2^-120 of the value.
      constexpr u32 kShort = 0x7b807b80;
      const u32 top = __byte_perm(word, 0, i == 0 ? 0x1404 : 0x3424);
      pair = (top & 0x80008000) | (top & 0x7f007f00) >> 4;
      scale = kHasGroups ? multiply_pairs(scale, kShort, T{}) : kShort;
    } else {
      pair = widen_bytes(word, i, T{});
      if constexpr (kHasGroups) pair = subtract_pairs(pair, twice(group.zero()), T{});
    }
    return kHasGroups || (kIsFp8 && !kIsF16) ? multiply_pairs(pair, scale, T{}) : pair;
  }

  // A packet of codes gives several packets of values. Each of those is a piece.
  static constexpr int kPerPiece = 16 / sizeof(T);
  static constexpr int kPieces = kPerPacket / kPerPiece;

  DEVICE static Packet piece(const Packet& codes, int piece, Group group) {
    Packet values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = 8 * piece + 2 * i;
      values.words[i] = pair(codes.words[k / kPerWord], k % kPerWord / 2, group);
    }
    return values;
  }

  DEVICE static Vector<float, kPerPiece> floats(const Packet& codes, int piece, Group group) {
    Vector<float, kPerPiece> values;
#pragma unroll
    for (int i = 0; i < kPerPiece; ++i) {
      const int k = kPerPiece * piece + i;
      values[i] = value(codes.words[k / kPerWord], k % kPerWord, group);
    }
    return values;
  }
};

// The scale and zero point of each packet of codes, for a tile's columns over one step along K, in
// shared memory.
template <class Kernel, int Lines, int Depth, int Threads>
struct GroupSlab {
  using Weight = Encoded<Kernel>;
  using Index = typename Kernel::Index;
  using Group = typename Weight::Group;
  static constexpr int kAlong = Depth / Weight::kPerPacket;
  static constexpr int kPackets = Lines * kAlong;
  Group groups[Weight::kHasGroups ? kPackets : 1];

  template <class Visit>
  DEVICE static void for_own_packets(Visit visit) {
#pragma unroll
    for (u32 first = 0; first < kPackets; first += Threads) {
      const u32 own = first + threadIdx.x % Threads;
      if (first + Threads <= kPackets || own < kPackets) visit(own, own / kAlong, own % kAlong);
    }
  }

  // Of the columns from `first` on, line_at(i) goes to place i. The last packet stands in for those
  // past an edge, where the results are dropped or the left operand is zero.
  template <class LineAt>
  DEVICE void start_fill(const Weight& weight, Index first, int k, LineAt line_at,
                         Packet* codes = nullptr) {
    for_own_packets([&](u32 own, int line, int packet) {
      const Index column = min(first + line_at(line), Kernel::columns() - 1);
      int at = k + packet * Weight::kPerPacket;
      if (Kernel::depth() % Depth != 0) at = min(at, int{Kernel::depth()} - Weight::kPerPacket);
      if (codes != nullptr) copy_packet_async(&codes[own], weight.at(column, at));
      if constexpr (Weight::kHasGroups) copy_word_async(&groups[own], weight.group_at(column, at));
    });
  }

  DEVICE Group group(int line, int packet) const {
    return Weight::kHasGroups ? groups[line * kAlong + packet] : Group{};
  }
};

// The same with the codes.
template <class Kernel, int Lines, int Depth, int Threads>
struct CodeSlab : GroupSlab<Kernel, Lines, Depth, Threads> {
  using Groups = GroupSlab<Kernel, Lines, Depth, Threads>;
  using Weight = Encoded<Kernel>;
  Packet codes[Groups::kPackets];

  template <class LineAt>
  DEVICE void start_fill(const Weight& weight, typename Kernel::Index first, int k,
                         LineAt line_at) {
    Groups::start_fill(weight, first, k, line_at, codes);
  }

  // Each thread decodes the packets that it copied, so it waits for nothing but its own copies.
  // place(line, i) is where a line's packet `i` of values goes.
  template <class Place>
  DEVICE void decode(Place place) const {
    Groups::for_own_packets([&](u32 own, int line, int packet) {
      const Packet held = codes[own];
      const auto group = this->group(line, packet);
#pragma unroll
      for (int i = 0; i < Weight::kPieces; ++i)
        place(line, packet * Weight::kPieces + i) = Weight::piece(held, i, group);
    });
  }
};

// Adds a warp's products over 64 of K, decoding straight into the registers that mma reads. The
// three functions take one of the warp's rows or columns, and a packet along it.
//
// A lane takes 16 adjacent values of K, which is not the order that mma expects. But it does so in
// both operands alike, and a sum does not care about its order.
template <class Kernel, int Bands, int Held, class Left, class CodesAt, class GroupOf>
DEVICE void multiply_codes(float (&sums)[Bands][Held], u32 k, Left left, CodesAt codes_at,
                           GroupOf group_of) {
  using Weight = Encoded<Kernel>;
  constexpr int kWords = 16 / Weight::kPerWord;
  const int quad = threadIdx.x % 32 / 4;
  k += threadIdx.x % 4 * 16;
  const u32 packet = k / Weight::kPerPacket;
#pragma unroll
  for (int piece = 0; piece < 2; ++piece) {
    Packet x[2 * Bands];
#pragma unroll
    for (int i = 0; i < 2 * Bands; ++i) x[i] = left(8 * i + quad, k / 8 + piece);
#pragma unroll
    for (int held = 0; held < Held; held += 4) {
      const int column = 2 * held + quad;
      const auto own =
          load<kWords>(codes_at(column, packet)->words + k % Weight::kPerPacket / Weight::kPerWord);
      const Packet w = Weight::piece({own[0], own[1], own[2 % kWords], own[3 % kWords]}, piece,
                                     group_of(column, packet));
#pragma unroll
      for (int i = 0; i < 4 * Bands; i += 2) {
        const u32* upper = x[i / 4 * 2].words + i % 4;
        const u32* lower = x[i / 4 * 2 + 1].words + i % 4;
        mma(*reinterpret_cast<float(*)[4]>(&sums[i / 4][held]),
            {upper[0], lower[0], upper[1], lower[1]}, {w.words[i % 4], w.words[i % 4 + 1]},
            typename Kernel::Operand{});
      }
    }
  }
}
