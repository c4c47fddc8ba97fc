// Attends one query to a round of keys, which the block holds in registers: on ordinary threads, or
// on tensor cores. Each warp has keys of its own, and a softmax over them.
//
// A thread holds a few packets of each of a few keys and values. Which ones is all that the two
// ways need to tell attention_one_query.cuh: `key_at(slot)` counts from the round's newest key. A
// thread's keys and values all lie within 64 of `first_at()`, so in two pages at most.
#pragma once

#include "attention/softmax.cuh"
#include "base/ptx_mma.cuh"

// A weighted sum of values, and the softmax that it was weighed against.
template <int Columns>
struct alignas(8) PartialAttention {
  float top;
  float total;
  float sums[Columns];
};

template <class Kernel, bool TensorCores = Kernel::kTensorCores>
struct QueryKeys;

// kLanes neighbouring lanes share a key, a packet each.
template <class Kernel>
struct QueryKeys<Kernel, false> {
  using T = typename Kernel::Operand;
  static constexpr int kLanes = Kernel::kLanes;
  static constexpr int kPerPacket = 16 / sizeof(T);
  static constexpr int kKeys = Kernel::kRound / (Kernel::kThreads / kLanes);
  static constexpr int kValues = kKeys;
  static constexpr int kKeyPackets = 1;
  static constexpr int kValuePackets = 1;

  const u32 thread = own_thread();
  Packet query[1];
  Packet keys[kKeys][1];
  Packet values[kValues][1];
  OnlineSoftmax<Kernel> softmax;
  float sums[kPerPacket] = {};

  DEVICE int first_at() const { return thread / kLanes * kKeys; }
  DEVICE int key_at(int slot) const { return first_at() + slot; }
  DEVICE int value_at(int slot) const { return key_at(slot); }
  DEVICE int key_column(int) const { return thread % kLanes * kPerPacket; }
  DEVICE int value_column(int) const { return key_column(0); }

  // score(at, product) is the logit of a key of the round.
  template <class Score>
  DEVICE void add_round(Score score) {
    const auto wide_query = unpack<T>(query[0]);
    float scores[kKeys];
    float top = -infinity();
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const auto key = unpack<T>(keys[i][0]);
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
      const auto value = unpack<T>(values[i][0]);
      softmax.total += weight;
#pragma unroll
      for (int j = 0; j < kPerPacket; ++j) sums[j] += weight * value[j];
    }
  }

  DEVICE void merge_warp(PartialAttention<Kernel::columns()>& to) const {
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

// The scores are the query, in every row of `a`, by 8 keys as `b`. That leaves a lane the scores of
// the keys whose weights it must hold in `b` of the second product, where `a` is the values,
// transposed. So nothing moves between lanes. As in matmul_few_rows.cuh, a lane's depths are
// adjacent in both operands, which a sum does not notice.
template <class Kernel>
struct QueryKeys<Kernel, true> {
  using T = typename Kernel::Operand;
  static constexpr int kOfWarp = Kernel::kRound / (Kernel::kThreads / 32);  // keys, in sixteens
  static constexpr int kKeys = kOfWarp / 8;
  static constexpr int kValues = kOfWarp / 4;
  static constexpr int kKeyPackets = ceil_div(Kernel::depth(), 32);
  static constexpr int kValuePackets = ceil_div(Kernel::columns(), 64);

  const u32 thread = own_thread();
  Packet query[kKeyPackets];
  Packet keys[kKeys][kKeyPackets];
  Packet values[kValues][kValuePackets];
  OnlineSoftmax<Kernel> softmax;
  float sums[kValuePackets][4][4] = {};  // for each word of values, its two columns at 0 and 2

  DEVICE int quad() const { return thread % 32 / 4; }
  DEVICE int part() const { return thread % 4; }
  DEVICE int first_at() const { return thread / 32 * kOfWarp; }
  DEVICE int key_at(int slot) const { return first_at() + 8 * slot + quad(); }
  DEVICE int value_at(int slot) const { return first_at() + slot / 2 * 8 + 2 * part() + slot % 2; }
  DEVICE int key_column(int packet) const { return 32 * packet + 8 * part(); }
  DEVICE int value_column(int packet) const { return 64 * packet + 8 * quad(); }

  // `weights` are those of the values in slots `first` to `first + 3`.
  DEVICE void add_values(int first, const u32 (&weights)[2]) {
    constexpr int kLows = 0x5410;
    constexpr int kHighs = 0x7632;
#pragma unroll
    for (int i = 0; i < 4 * kValuePackets; ++i) {
      const auto word = [&](int slot) { return values[first + slot][i / 4].words[i % 4]; };
      mma(sums[i / 4][i % 4],
          {__byte_perm(word(0), word(1), kLows), __byte_perm(word(0), word(1), kHighs),
           __byte_perm(word(2), word(3), kLows), __byte_perm(word(2), word(3), kHighs)},
          weights, T{});
    }
  }

  template <class Score>
  DEVICE void add_round(Score score) {
    float products[kKeys][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kKeyPackets; i += 2) {
      const u32* q = &query[i / 4].words[i % 4];
#pragma unroll
      for (int slot = 0; slot < kKeys; ++slot) {
        const u32* k = &keys[slot][i / 4].words[i % 4];
        mma(products[slot], {q[0], 0, q[1], 0}, {k[0], k[1]}, T{});
      }
    }
    float scores[kValues];
    float top = -infinity();
#pragma unroll
    for (int slot = 0; slot < kValues; ++slot) {
      scores[slot] = score(value_at(slot), products[slot / 2][slot % 2]);
      top = fmaxf(top, scores[slot]);
    }
    const float shrink = softmax.raise_top(merge_lanes<4>(top, Larger()));
#pragma unroll
    for (int i = 0; i < 16 * kValuePackets; i += 2) sums[i / 16][i / 4 % 4][i % 4] *= shrink;
#pragma unroll
    for (int first = 0; first < kValues; first += 4) {
      float weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[i] = softmax.weight_of(scores[first + i]);
        softmax.total += weights[i];
      }
      add_values(first, {pack(weights[0], weights[1], T{}), pack(weights[2], weights[3], T{})});
    }
  }

  DEVICE void merge_warp(PartialAttention<Kernel::columns()>& to) const {
    const float total = merge_lanes<4>(softmax.total, Add());
#pragma unroll
    for (int i = 0; i < 4 * kValuePackets; ++i) {
      const int column = value_column(i / 4) + i % 4 * 2;
      const float(&of_word)[4] = sums[i / 4][i % 4];
      if (part() == 0 && column < Kernel::columns())
        store(&to.sums[column], Vector<float, 2>{of_word[0], of_word[2]});
    }
    if (thread % 32 == 0) store(&to.top, Vector<float, 2>{softmax.top, total});
  }
};
