// Computes attention for one query a head: the decode stage that reads the KV cache.
//
// A block takes its keys a round at a time, newest first. So the key that this step added is always
// in the same registers, and with kLoadsEarly all others are loaded while the work ahead still
// runs. A long context is split over up to kSplits blocks, and one of them merges their results.
#pragma once

#include "attention/query_keys.cuh"

// Two columns of a PartialAttention.
struct PartialPair {
  Vector<float, 2> softmax;  // the top and the total
  Vector<float, 2> sums;
};

// The first `count` parts, merged in order.
template <class Kernel, int Most>
DEVICE PartialPair merge_parts(const PartialPair (&parts)[Most], int count) {
  OnlineSoftmax<Kernel> softmax;
#pragma unroll
  for (int i = 0; i < Most; ++i) {
    if (i < count) softmax.top = fmaxf(softmax.top, parts[i].softmax[0]);
  }
  Vector<float, 2> sums{};
#pragma unroll
  for (int i = 0; i < Most; ++i) {
    if (i >= count) continue;
    const float weight = softmax.weight_of(parts[i].softmax[0]);
    softmax.total += weight * parts[i].softmax[1];
    sums[0] += weight * parts[i].sums[0];
    sums[1] += weight * parts[i].sums[1];
  }
  return {{softmax.top, softmax.total}, sums};
}

// Whether the kernel has `make_query` and `make_key`, such as a norm and rotary positions. Then no
// query is in memory, and `make_key` also writes the key to the cache, for later steps.
template <class Kernel>
constexpr bool kMakesQuery = requires {
  Kernel::kHasPrologue;
};

// The body of both schedules: one block's share of one head.
template <class Kernel>
struct OneQuery {
  using Index = typename Kernel::Index;
  using T = typename Kernel::Operand;
  using Held = QueryKeys<Kernel>;
  using Partial = PartialAttention<Kernel::columns()>;
  static constexpr int kWarps = Kernel::kThreads / 32;
  static constexpr int kRound = Kernel::kRound;
  static_assert(kWarps * sizeof(Partial) <= Kernel::kSharedBytes);

  const Kernel& kernel;
  const Index matrix;
  const int split;
  const T* const key_rows;
  const T* const value_rows;
  Held held;
  const int column = 2 * held.thread;  // the first of the two that this thread finishes, if any
  int splits;
  KeyRange mine;
  bool has_newest;  // whether its first key is the one that this step added

  DEVICE OneQuery(const Kernel& kernel, Index task, const T* keys, const T* values)
      : kernel(kernel),
        matrix(task % kernel.matrices()),
        split(task / kernel.matrices()),
        key_rows(keys + kernel.key_start(matrix)),
        value_rows(values + kernel.value_start(matrix)) {}

  DEVICE void find_keys() {
    const Index position = kernel.first_position(matrix);
    const KeyRange all = keys_of(kernel, position, kernel.keys());
    const int rounds = max(ceil_div(all.end - all.begin, kRound), 1);
    const int rounds_each = ceil_div(rounds, Kernel::kSplits);
    splits = Kernel::kSplits == 1 ? 1 : ceil_div(rounds, rounds_each);
    mine.end = all.end - split * rounds_each * kRound;
    mine.begin = max(mine.end - rounds_each * kRound, all.begin);
    has_newest = mine.end - 1 == position;
  }

  // A thread's rows from `edge` on have the `newer` shift, and those in the page before the
  // `older`.
  struct TwoPages {
    int edge;
    Index newer;
    Index older;
  };

  // Loads one side of a round, whose newest row is `last`, with zeros for those not `wanted`.
  template <int Columns, int Slots, int Packets, class At, class Column>
  DEVICE static void load_rows(Packet (&to)[Slots][Packets], const T* rows, Index stride, int last,
                               TwoPages pages, KeyRange wanted, At at, Column column) {
    // The rest lie at fixed offsets from these.
    const T* newer = rows + ((last - at(0) + pages.newer) * stride + column(0));
    const T* older = rows + ((last - at(0) + pages.older) * stride + column(0));
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      const T* first = last - at(slot) >= pages.edge ? newer : older;
#pragma unroll
      for (int i = 0; i < Packets; ++i) {
        const T* from = first + ((at(0) - at(slot)) * stride + column(i) - column(0));
        to[slot][i] =
            wanted.holds(last - at(slot)) && column(i) < Columns ? load_once(from) : Packet{};
      }
    }
  }

  DEVICE void load_round(int end, KeyRange wanted) {
    int edge = 0;
    if constexpr (kIsPaged<Kernel>) edge = max(end - 1 - held.first_at(), 0) & -Kernel::kPageKeys;
    const auto newer = page_shift(kernel, matrix, edge);
    const auto older = page_shift(kernel, matrix, max(edge - 1, 0));
    load_rows<Kernel::depth()>(
        held.keys, key_rows, kernel.key_stride(), end - 1, {edge, newer.key, older.key}, wanted,
        [&](int slot) { return held.key_at(slot); }, [&](int i) { return held.key_column(i); });
    load_rows<Kernel::columns()>(
        held.values, value_rows, kernel.value_stride(), end - 1, {edge, newer.value, older.value},
        wanted, [&](int slot) { return held.value_at(slot); },
        [&](int i) { return held.value_column(i); });
  }

  DEVICE const T* key_row(int key) const {
    return key_rows + (key + page_shift(kernel, matrix, key).key) * kernel.key_stride();
  }
  DEVICE const T* value_row(int key) const {
    return value_rows + (key + page_shift(kernel, matrix, key).value) * kernel.value_stride();
  }

  DEVICE void load_settled() { load_round(mine.end, {mine.begin, mine.end - has_newest}); }

  // Each calls read(packet, from, wanted) for the packets of one row that `load_settled` skips.
  template <class Row, class Read>
  DEVICE void read_query(Row row, Read read) {
#pragma unroll
    for (int i = 0; i < Held::kKeyPackets; ++i) {
      held.query[i] = {};
      read(held.query[i], row + held.key_column(i), held.key_column(i) < kernel.depth());
    }
  }

  template <class Row, class Read>
  DEVICE void read_new_key(Row key, Read read) {
#pragma unroll
    for (int i = 0; i < Held::kKeyPackets; ++i) {
      read(held.keys[0][i], key + held.key_column(i),
           has_newest && held.key_at(0) == 0 && held.key_column(i) < kernel.depth());
    }
  }

  template <class Row, class Read>
  DEVICE void read_new_value(Row value, Read read) {
#pragma unroll
    for (int i = 0; i < Held::kValuePackets; ++i) {
      read(held.values[0][i], value + held.value_column(i),
           has_newest && held.value_at(0) == 0 && held.value_column(i) < kernel.columns());
    }
  }

  // The last two warps compute the query and the newest key into the shared memory after the
  // partials, while the first one gets the newest value.
  template <class GetValue>
  DEVICE void run_prologue(Partial* of_warps, GetValue get_value) {
    static_assert(kWarps * sizeof(Partial) + 2 * Kernel::depth() * sizeof(T) <=
                  Kernel::kSharedBytes);
    T* const query = reinterpret_cast<T*>(of_warps + kWarps);
    T* const key = query + Kernel::depth();
    Team<32> team{nullptr, static_cast<int>(held.thread % 32)};
    if (held.thread / 32 == kWarps - 1) kernel.make_query(team, matrix, query);
    if (held.thread / 32 == kWarps - 2 && split == 0) kernel.make_key(team, matrix, key);
    get_value();
    sync_threads<Kernel::kThreads>();
    const auto read = [](Packet& packet, const T* from, bool wanted) {
      if (wanted) packet = *reinterpret_cast<const Packet*>(from);
    };
    read_query(query, read);
    read_new_key(key, read);
  }

  DEVICE bool has_column() const { return column < kernel.columns(); }

  // The query and the first round are in hand.
  DEVICE PartialPair attend(Partial* of_warps) {
#pragma unroll 1
    for (int end = mine.end;;) {
      held.add_round([&](int at, float product) {
        const int key = end - 1 - at;
        return key >= mine.begin ? kernel.score(matrix, 0, key, product) : -infinity();
      });
      end -= kRound;
      if (end <= mine.begin) break;
      load_round(end, mine);
      if constexpr (Kernel::kRoundsAhead > 0) prefetch_round(end - Kernel::kRoundsAhead * kRound);
    }
    held.merge_warp(of_warps[held.thread / 32]);
    sync_threads<Kernel::kThreads>();
    if (!has_column()) return {};
    PartialPair parts[kWarps];
#pragma unroll
    for (int i = 0; i < kWarps; ++i)
      parts[i] = {load<2>(&of_warps[i].top), load<2>(&of_warps[i].sums[column])};
    return merge_parts<Kernel>(parts, kWarps);
  }

  // Where a split's PartialAttention lies among those of all blocks, in floats.
  DEVICE Index partial_at(int of_split) const {
    return (matrix * Kernel::kSplits + of_split) * (kernel.columns() + 2);
  }

  template <class Floats>
  DEVICE void share(Floats partials, const PartialPair& own) const {
    if (column == 0) store(partials + partial_at(split), own.softmax);
    if (has_column()) store(partials + (partial_at(split) + 2 + column), own.sums);
  }

  DEVICE void finish(const PartialPair& all) const {
    const float scale = OnlineSoftmax<Kernel>{all.softmax[0], all.softmax[1]}.normaliser(kernel);
    fetch_and_finish(kernel, matrix, Index{0}, Index{column},
                     Vector<float, 2>{all.sums[0] * scale, all.sums[1] * scale});
  }

  // Brings keys and their values into L2, a line for each thread, as many as that makes.
  DEVICE void prefetch(KeyRange keys) const {
    constexpr int kPerLine = 128 / sizeof(T);
    constexpr int kLines = ceil_div(Kernel::depth(), kPerLine);
    const int key = keys.begin + threadIdx.x / 2 / kLines;
    const int at = threadIdx.x / 2 % kLines * kPerLine;
    const bool of_values = threadIdx.x % 2;
    if (key >= keys.end || (of_values && at >= kernel.columns())) return;
    prefetch_to_l2((of_values ? value_row(key) : key_row(key)) + at);
  }

  DEVICE void prefetch_round(int end) const { prefetch({max(end - kRound, mine.begin), end}); }
};

// Whether this block is the last of `blocks` to come here. What the others wrote is then visible.
DEVICE bool is_last_block(int* ticket, int blocks) {
  __syncthreads();
  const bool is_last = threadIdx.x == 0 && take_ticket(ticket) == blocks - 1;
  if (is_last) *ticket = 0;
  return __syncthreads_or(is_last);
}

template <AttentionKernel Kernel, class T>
DEVICE void attention_one_query(const Kernel& kernel, const T* queries, const T* keys,
                                const T* values, float* partials, int* tickets) {
  using Stage = OneQuery<Kernel>;
  const auto read = [](Packet& packet, const T* from, bool wanted) {
    if (wanted) packet = load_once(from);
  };
  start_next_kernel();
  // A cache's lengths, pages and rows from earlier steps are settled for the whole program.
  if constexpr (!Kernel::kLoadsEarly) wait_for_earlier_kernels();
  Stage stage(kernel, blockIdx.x, keys, values);
  if constexpr (Kernel::kLoadsEarly || kMakesQuery<Kernel>) {
    stage.find_keys();
    stage.load_settled();
#pragma unroll
    for (int i = 1; i <= Kernel::kRoundsAhead; ++i)
      stage.prefetch_round(stage.mine.end - i * Kernel::kRound);
    const int newest = max(stage.mine.end - 1, 0);
    const T* const new_key = stage.key_row(newest);
    const T* const new_value = stage.value_row(newest);
    wait_for_earlier_kernels();
    if (stage.split >= stage.splits) return;
    if constexpr (kMakesQuery<Kernel>) {
      stage.run_prologue(&shared_memory<typename Stage::Partial>(),
                         [&] { stage.read_new_value(new_value, read); });
    } else {
      stage.read_query(queries + kernel.query_start(stage.matrix), read);
      stage.read_new_key(new_key, read);
      stage.read_new_value(new_value, read);
    }
  } else {
    // The keys wait for the row's length. These need not.
    stage.read_query(queries + kernel.query_start(stage.matrix), read);
    if (stage.split == 0) stage.prefetch({0, static_cast<int>(kernel.keys())});
    stage.find_keys();
    if (stage.split >= stage.splits) return;
    stage.load_round(stage.mine.end, stage.mine);
  }

  PartialPair all = stage.attend(&shared_memory<typename Stage::Partial>());
  if (stage.splits > 1) {
    stage.share(partials, all);
    if (!is_last_block(tickets + stage.matrix, stage.splits) || !stage.has_column()) return;
    const auto pair = [](const float* from) {
      return Vector<float, 2>{load_from_other_block(from), load_from_other_block(from + 1)};
    };
    PartialPair parts[Kernel::kSplits];
#pragma unroll
    for (int i = 0; i < Kernel::kSplits; ++i) {
      const float* part = partials + stage.partial_at(min(i, stage.splits - 1));
      parts[i] = {pair(part), pair(part + 2 + stage.column)};
    }
    all = merge_parts<Kernel>(parts, stage.splits);
  }
  if (stage.has_column()) stage.finish(all);
}

template <AttentionKernel Kernel, class T>
DEVICE void attention_one_query(const Kernel& kernel, const T* keys, const T* values,
                                float* partials, int* tickets) {
  static_assert(kMakesQuery<Kernel>);
  attention_one_query<Kernel, T>(kernel, nullptr, keys, values, partials, tickets);
}
