// Attention for one query a head: the decode stage that reads the KV cache.
//
// kLanes neighbouring lanes share a key, a packet each, and a thread holds kKeysPerThread keys.
// With kLoadsEarly, the keys of earlier steps are loaded while the kernel ahead still runs. A long
// context is split over up to kSplits blocks, and the last of them to finish merges their results.
#pragma once

#include "softmax.cuh"

// A weighted sum of values, and the softmax that it was weighed against.
template <int Columns>
struct PartialAttention {
  float top;
  float total;
  float sums[Columns];
};

// One column of the first `count` parts, merged in order into a fresh softmax.
template <int Most, class Kernel, class Part, class Read>
DEVICE float merge_parts(OnlineSoftmax<Kernel>& softmax, const Part* parts, int count, int column,
                         Read read) {
  float tops[Most];
#pragma unroll
  for (int i = 0; i < Most; ++i) {
    tops[i] = i < count ? read(&parts[i].top) : -infinity();
    softmax.top = fmaxf(softmax.top, tops[i]);
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Most; ++i) {
    if (i >= count) continue;
    const float weight = softmax.weight_of(tops[i]);
    softmax.total += weight * read(&parts[i].total);
    sum += weight * read(&parts[i].sums[column]);
  }
  return sum;
}

template <class Kernel>
struct OneQuery {
  using Index = typename Kernel::Index;
  using T = typename Kernel::Operand;
  static constexpr int kLanes = Kernel::kLanes;
  static constexpr int kKeys = Kernel::kKeysPerThread;
  static constexpr int kPerPacket = 16 / sizeof(T);
  static constexpr int kKeysApart = Kernel::kThreads / kLanes;
  static constexpr int kRound = kKeys * kKeysApart;
  using Partial = PartialAttention<Kernel::columns()>;

  const Kernel& kernel;
  const Index matrix;
  const T* const key_rows;
  const T* const value_rows;
  const int column = threadIdx.x % kLanes * kPerPacket;
  Packet keys[kKeys] = {};
  Packet values[kKeys] = {};
  OnlineSoftmax<Kernel> softmax;
  float sums[kPerPacket] = {};

  DEVICE static int key_of(int first, int i) {
    return first + i * kKeysApart + threadIdx.x / kLanes;
  }

  // Loads those of the round's keys that are `wanted`.
  DEVICE void load_round(int first, KeyRange wanted) {
    const T* key = key_rows + (key_of(first, 0) * kernel.key_stride() + column);
    const T* value = value_rows + (key_of(first, 0) * kernel.value_stride() + column);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      if (!wanted.holds(key_of(first, i))) continue;
      if (column < kernel.depth()) keys[i] = load_once(key + i * kKeysApart * kernel.key_stride());
      if (column < kernel.columns())
        values[i] = load_once(value + i * kKeysApart * kernel.value_stride());
    }
  }

  // Brings the first keys and values into L2, a line of 8 packets for each thread.
  DEVICE void prefetch_first_round() const {
    const int packet = threadIdx.x / 2 * 8;
    const int key = packet / kLanes;
    const int at = packet % kLanes * kPerPacket;
    const bool of_values = threadIdx.x % 2;
    if (key >= kernel.keys() || at >= (of_values ? kernel.columns() : kernel.depth())) return;
    prefetch_to_l2(of_values ? value_rows + (key * kernel.value_stride() + at)
                             : key_rows + (key * kernel.key_stride() + at));
  }

  DEVICE Packet load_query(const T* queries) const {
    return column < kernel.depth() ? load_once(queries + kernel.query_start(matrix) + column)
                                   : Packet{};
  }

  DEVICE void add_round(const Vector<float, kPerPacket>& query, int first, int end) {
    float scores[kKeys];
    float top = -infinity();
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const auto key = unpack<T>(keys[i]);
      float product = 0;
#pragma unroll
      for (int k = 0; k < kPerPacket; ++k) product += query[k] * key[k];
      product = merge_lanes<kLanes>(product, Add());
      scores[i] =
          key_of(first, i) < end ? kernel.score(matrix, 0, key_of(first, i), product) : -infinity();
      top = fmaxf(top, scores[i]);
    }
    const float shrink = softmax.raise_top(merge_lanes<32, kLanes>(top, Larger()));
#pragma unroll
    for (int j = 0; j < kPerPacket; ++j) sums[j] *= shrink;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const float weight = softmax.weight_of(scores[i]);
      const auto value = unpack<T>(values[i]);
      softmax.total += weight;
#pragma unroll
      for (int j = 0; j < kPerPacket; ++j) sums[j] += weight * value[j];
      values[i] = {};  // the next round may have no key here
    }
  }

  DEVICE void merge_warp(Partial& to) const {
    const float total = merge_lanes<32, kLanes>(softmax.total, Add());
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < kPerPacket; ++j) {
      const float sum = merge_lanes<32, kLanes>(sums[j], Add());
      if (lane < kLanes && column < kernel.columns()) to.sums[column + j] = sum;
    }
    if (lane != 0) return;
    to.top = softmax.top;
    to.total = total;
  }
};

// Whether this block is the last of `blocks` to come here. What the others wrote is then visible.
DEVICE bool is_last_block(int* ticket, int blocks) {
  __syncthreads();
  const bool is_last = threadIdx.x == 0 && take_ticket(ticket) == blocks - 1;
  if (is_last) *ticket = 0;
  return __syncthreads_or(is_last);
}

template <class Kernel, class T>
DEVICE void attention_one_query(const Kernel& kernel, const T* queries, const T* keys,
                                const T* values, float* scratch, int* tickets) {
  using Index = typename Kernel::Index;
  using Stage = OneQuery<Kernel>;
  using Partial = typename Stage::Partial;
  constexpr int kWarps = Kernel::kThreads / 32;
  static_assert(kWarps * sizeof(Partial) <= Kernel::kSharedBytes &&
                Kernel::columns() <= Kernel::kThreads);
  start_next_kernel();
  // A cache's lengths and slots, and its rows from earlier steps, are settled for the whole
  // program.
  if constexpr (!Kernel::kLoadsEarly) wait_for_earlier_kernels();

  const Index matrix = blockIdx.x % kernel.matrices();
  const int split = blockIdx.x / kernel.matrices();
  Stage stage{kernel, matrix, keys + kernel.key_start(matrix), values + kernel.value_start(matrix)};
  Packet query;
  if constexpr (!Kernel::kLoadsEarly) {
    // The loads below wait for the row's length. These need not.
    query = stage.load_query(queries);
    if (split == 0) stage.prefetch_first_round();
  }
  const Index position = kernel.first_position(matrix);
  const KeyRange all = keys_of(kernel, position);
  const int rounds = max(ceil_div(all.end - all.begin, Stage::kRound), 1);
  const int rounds_each = ceil_div(rounds, Kernel::kSplits);
  const int splits = ceil_div(rounds, rounds_each);
  const int begin = all.begin + split * rounds_each * Stage::kRound;
  const int end = min(begin + rounds_each * Stage::kRound, all.end);
  const int settled = Kernel::kLoadsEarly ? min(static_cast<int>(position), end) : 0;
  if constexpr (Kernel::kLoadsEarly) {
    stage.load_round(begin, {begin, settled});
    wait_for_earlier_kernels();
  }
  if (split >= splits) return;

  if constexpr (Kernel::kLoadsEarly) query = stage.load_query(queries);
  stage.load_round(begin, {settled, end});
  for (int first = begin; first < end; first += Stage::kRound) {
    if (first > begin) stage.load_round(first, {first, end});
    stage.add_round(unpack<T>(query), first, end);
  }
  Partial* of_warps = &shared_memory<Partial>();
  stage.merge_warp(of_warps[threadIdx.x / 32]);
  __syncthreads();

  // From here on a thread is a column.
  const Index column = threadIdx.x;
  const bool has_column = column < kernel.columns();
  OnlineSoftmax<Kernel> softmax;
  float sum = 0;
  if (has_column)
    sum = merge_parts<kWarps>(softmax, of_warps, kWarps, column, [](const float* x) { return *x; });
  if (Kernel::kSplits > 1 && splits > 1) {
    Partial* of_blocks = reinterpret_cast<Partial*>(scratch) + matrix * Kernel::kSplits;
    if (has_column) of_blocks[split].sums[column] = sum;
    if (column == 0) {
      of_blocks[split].top = softmax.top;
      of_blocks[split].total = softmax.total;
    }
    if (!is_last_block(tickets + matrix, splits) || !has_column) return;
    softmax = {};
    sum = merge_parts<Kernel::kSplits>(softmax, of_blocks, splits, column,
                                       [](const float* x) { return load_from_other_block(x); });
  }
  const Vector<float, 1> result{sum * softmax.normaliser(kernel)};
  if (has_column) fetch_and_finish(kernel, matrix, Index{0}, column, result);
}
