// Attends to a round of keys, which the block holds in registers: one query on ordinary threads, or
// up to 8 on tensor cores. Each warp has keys of its own, and a softmax over them for each query.
//
// A thread holds a few packets of one query, and of a few keys and values. Which ones is all that
// the two ways need to tell attention_few_queries.cuh: `key_at(i)` counts from the round's newest
// key. A thread's keys and values all lie within 64 of `first_at()`, so in two pages at most.
#pragma once

#include "attention/key_splits.cuh"
#include "base/ptx_narrow.cuh"

// Eight values of FP8, where a thread's share of a row is no more.
struct alignas(8) HalfPacket {
  u32 words[2];
};

template <class Kernel, bool TensorCores = Kernel::kTensorCores>
struct QueryKeys;

// kLanes neighbouring lanes share a key, a packet each.
template <class Kernel>
struct QueryKeys<Kernel, false> {
  using T = typename Kernel::Operand;
  using KeyPacket = typename Either<kWidens<Kernel>, HalfPacket, Packet>::Type;
  static constexpr int kLanes = Kernel::kLanes;
  static constexpr int kPerPacket = 16 / sizeof(T);
  static constexpr int kKeys = Kernel::kRound / (Kernel::kThreads / kLanes);
  static constexpr int kValues = kKeys;
  static constexpr int kQueryPackets = 1;
  static constexpr int kKeyPackets = 1;
  static constexpr int kValuePackets = 1;

  const u32 thread;
  Packet query[1];
  KeyPacket keys[kKeys][1];
  KeyPacket values[kValues][1];
  OnlineSoftmax<Kernel> softmax;
  float sums[kPerPacket] = {};

  DEVICE explicit QueryKeys(u32 thread) : thread(thread) {}

  DEVICE static constexpr int slot() { return 0; }
  DEVICE int first_at() const { return thread / kLanes * kKeys; }
  DEVICE int key_at(int i) const { return first_at() + i; }
  DEVICE int value_at(int i) const { return key_at(i); }
  DEVICE int key_column(int) const { return thread % kLanes * kPerPacket; }
  DEVICE int query_column(int) const { return key_column(0); }
  DEVICE int value_column(int) const { return key_column(0); }

  DEVICE static Vector<float, kPerPacket> floats_of(const KeyPacket& packet) {
    if constexpr (kWidens<Kernel>) {
      return unpack<T>(widen_words(packet.words, typename Kernel::Stored{}));
    } else {
      return unpack<T>(packet);
    }
  }

  // score(at, product) is the logit of a key of the round.
  template <class Score>
  DEVICE void add_round(Score score) {
    const auto wide_query = unpack<T>(query[0]);
    float scores[kKeys];
    float top = -infinity();
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const auto key = floats_of(keys[i][0]);
      float product = 0;
#pragma unroll
      for (int k = 0; k < kPerPacket; ++k) product += wide_query[k] * key[k];
      scores[i] = score(key_at(i), merge_lanes<kLanes>(product, Add()));
      top = fmaxf(top, scores[i]);
    }
    const float shrink = softmax.raise_top(merge_lanes<32, kLanes>(top, Larger()));
#pragma unroll
    for (int j = 0; j < kPerPacket; ++j) sums[j] *= shrink;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const float weight = softmax.weight_of(scores[i]);
      const auto value = floats_of(values[i][0]);
      softmax.total += weight;
#pragma unroll
      for (int j = 0; j < kPerPacket; ++j) sums[j] += weight * value[j];
    }
  }

  DEVICE void merge_warp(PartialAttention<Kernel::columns()> (&slots)[1]) const {
    auto& to = slots[0];
    const float total = merge_lanes<32, kLanes>(softmax.total, Add());
    const int lane = thread % 32;
    const int column = value_column(0);
#pragma unroll
    for (int j = 0; j < kPerPacket; ++j) {
      const float sum = merge_lanes<32, kLanes>(sums[j], Add());
      if (lane < kLanes && column < Kernel::columns()) to.sums[column + j] = sum;
    }
    if (lane == 0) store(&to.top, Vector<float, 2>{softmax.top, total});
  }
};

// The scores are the queries, one in each row of `a`, by 8 keys as `b`. That leaves a lane the
// scores whose weights it must hold in `b` of the second product, where `a` is the values,
// transposed. So no score moves between lanes. As in matmul_few_rows.cuh, a lane's depths are
// adjacent in both operands, which a sum does not notice.
template <class Kernel>
struct QueryKeys<Kernel, true> {
  using T = typename Kernel::Operand;
  using Stored = typename Kernel::Stored;
  using ValuePacket =
      typename Either<kWidens<Kernel> && Kernel::columns() <= 64, HalfPacket, Packet>::Type;
  static constexpr int kKeyPairs = 8 / sizeof(Stored);  // in a packet
  static constexpr int kValuePairs = sizeof(ValuePacket) / sizeof(Stored) / 2;
  static constexpr int kOfWarp = Kernel::kRound / (Kernel::kThreads / 32);  // keys, in eights
  static constexpr int kSlots = Kernel::kGroup * Kernel::kQueries;
  static constexpr int kKeys = kOfWarp / 8;
  static constexpr int kValues = kOfWarp / 4;
  static constexpr int kKeyPackets = ceil_div(Kernel::depth(), 8 * kKeyPairs);
  static constexpr int kQueryPackets = kKeyPackets * kKeyPairs / 4;
  static constexpr int kValuePackets = ceil_div(Kernel::columns(), 16 * kValuePairs);

  const u32 thread;
  Packet query[kQueryPackets];
  Packet keys[kKeys][kKeyPackets];
  ValuePacket values[kValues][kValuePackets];
  OnlineSoftmax<Kernel> softmax;
  // For each pair of values: its first column for the slots 2 * part() and after, then its second.
  float sums[kValuePackets][kValuePairs][4] = {};

  DEVICE explicit QueryKeys(u32 thread) : thread(thread) {}

  DEVICE int quad() const { return thread % 32 / 4; }
  DEVICE int part() const { return thread % 4; }
  DEVICE int first_at() const { return thread / 32 * kOfWarp; }
  DEVICE int slot() const { return min(quad(), kSlots - 1); }
  DEVICE int key_at(int i) const { return first_at() + 8 * i + quad(); }
  DEVICE int value_at(int i) const { return first_at() + i / 2 * 8 + 2 * part() + i % 2; }
  DEVICE int key_column(int packet) const { return 2 * kKeyPairs * (4 * packet + part()); }
  DEVICE int value_column(int packet) const { return 2 * kValuePairs * (8 * packet + quad()); }
  DEVICE int query_column(int packet) const {
    return key_column(4 * packet / kKeyPairs) + 8 * packet % (2 * kKeyPairs);
  }

  // The pair of a key that meets word `i` of the query.
  DEVICE u32 key_pair(int key, int i) const {
    const Packet& packet = keys[key][i / kKeyPairs];
    if constexpr (kWidens<Kernel>)
      return widen_pair(packet.words[i % kKeyPairs / 2], i % 2, Stored{});
    return packet.words[i % 4];
  }

  // Pair `i` of two values, transposed: their first columns, and then their second.
  DEVICE Vector<u32, 2> value_pairs(int value, int i) const {
    if (value >= kValues) return {};
    const int word = i % kValuePairs * sizeof(Stored) / 2;
    const u32 one = values[value][i / kValuePairs].words[word];
    const u32 other = values[value + 1][i / kValuePairs].words[word];
    if constexpr (kWidens<Kernel>) {
      const u32 codes = __byte_perm(one, other, i % 2 == 0 ? 0x5140 : 0x7362);
      return {widen_pair(codes, 0, Stored{}), widen_pair(codes, 1, Stored{})};
    }
    return {__byte_perm(one, other, 0x5410), __byte_perm(one, other, 0x7632)};
  }

  // `weights` are those of the values `first` to `first + 3`.
  DEVICE void add_values(int first, const u32 (&weights)[2]) {
#pragma unroll
    for (int i = 0; i < kValuePairs * kValuePackets; ++i) {
      const Vector<u32, 2> near = value_pairs(first, i);
      const Vector<u32, 2> far = value_pairs(first + 2, i);
      mma(sums[i / kValuePairs][i % kValuePairs], {near[0], near[1], far[0], far[1]}, weights, T{});
    }
  }

  template <class Score>
  DEVICE void add_round(Score score) {
    float products[kKeys][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kQueryPackets; i += 2) {
      const u32* q = &query[i / 4].words[i % 4];
#pragma unroll
      for (int j = 0; j < kKeys; ++j)
        mma(products[j], {q[0], 0, q[1], 0}, {key_pair(j, i), key_pair(j, i + 1)}, T{});
    }
    float scores[kValues];
    float top = -infinity();
#pragma unroll
    for (int j = 0; j < kValues; ++j) {
      scores[j] = score(value_at(j), products[j / 2][j % 2]);
      top = fmaxf(top, scores[j]);
    }
    const float shrink = softmax.raise_top(merge_lanes<4>(top, Larger()));
#pragma unroll
    for (int side = 0; side < 2 && side < kSlots; ++side) {
      const float of_slot = kSlots == 1 ? shrink : __shfl_sync(~0u, shrink, 8 * part() + 4 * side);
#pragma unroll
      for (int i = side; i < 4 * kValuePairs * kValuePackets; i += 2)
        sums[i / 4 / kValuePairs][i / 4 % kValuePairs][i % 4] *= of_slot;
    }
#pragma unroll
    for (int first = 0; first < kValues; first += 4) {
      float weights[4] = {};
#pragma unroll
      for (int i = 0; i < 4 && i < kValues; ++i) {
        weights[i] = softmax.weight_of(scores[first + i]);
        softmax.total += weights[i];
      }
      add_values(first, {pack(weights[0], weights[1], T{}), pack(weights[2], weights[3], T{})});
    }
  }

  DEVICE void merge_warp(PartialAttention<Kernel::columns()> (&slots)[kSlots]) const {
    const float total = merge_lanes<4>(softmax.total, Add());
#pragma unroll
    for (int side = 0; side < 2 && side < kSlots; ++side) {
      if (2 * part() + side >= kSlots) break;
#pragma unroll
      for (int i = 0; i < kValuePairs * kValuePackets; ++i) {
        const int column = value_column(i / kValuePairs) + i % kValuePairs * 2;
        const float(&of_pair)[4] = sums[i / kValuePairs][i % kValuePairs];
        if (column < Kernel::columns()) {
          store(&slots[2 * part() + side].sums[column],
                Vector<float, 2>{of_pair[side], of_pair[2 + side]});
        }
      }
    }
    if (part() == 0 && quad() < kSlots)
      store(&slots[quad()].top, Vector<float, 2>{softmax.top, total});
  }
};
