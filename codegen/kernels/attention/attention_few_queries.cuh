// Computes attention for up to 8 queries that share their keys: the decode stage that reads the KV
// cache. They are those of a group of heads, or a few of one head.
//
// A block takes its keys a round at a time, newest first. So the key that this step added is always
// in the same registers, and with kLoadsEarly all others are loaded while the work ahead still
// runs. A long context is split between blocks.
#pragma once

#include "attention/query_keys.cuh"

// Whether the kernel has `make_query` and `make_key`, such as a norm and rotary positions. Then no
// query is in memory, and `make_key` also writes the key to the cache, for later steps.
template <class Kernel>
constexpr bool kMakesQuery = requires {
  Kernel::kHasPrologue;
};

// Where a step checks guessed tokens, its rows are one text's next tokens. A row's newest keys are
// then its own and those of the `earlier_rows` before it, whose heads lie kRowHeads apart.
template <class Kernel>
constexpr bool kChainsRows = requires {
  Kernel::kMostNew;
};

template <class Kernel, class Loaded>
DEVICE Loaded load_packet(const void* from) {
  if constexpr (kSameType<Loaded, Packet>) {
    return load_once(from, !kIsPaged<Kernel>);
  } else {
    return *static_cast<const Loaded*>(from);
  }
}

// The keys and values of one head, in memory.
template <class Kernel>
struct KeyRows {
  using Index = typename Kernel::Index;
  using T = typename Kernel::Stored;
  const Kernel& kernel;
  const Index matrix;
  const T* const keys;
  const T* const values;

  DEVICE KeyRows(const Kernel& kernel, Index matrix, const T* keys, const T* values)
      : kernel(kernel),
        matrix(matrix),
        keys(keys + kernel.key_start(matrix)),
        values(values + kernel.value_start(matrix)) {}

  DEVICE const T* key(int at) const {
    return keys + (at + page_shift(kernel, matrix, at).key) * kernel.key_stride();
  }
  DEVICE const T* value(int at) const {
    return values + (at + page_shift(kernel, matrix, at).value) * kernel.value_stride();
  }

  // A whole warp brings these into L2, a page at a time. It leaves rows that have gaps between
  // them.
  DEVICE void prefetch(int begin, int end) const {
    constexpr int kPiece = 64;
    if (kernel.key_stride() != Kernel::depth() || kernel.value_stride() != Kernel::columns())
      return;
#pragma unroll 1
    while (end > begin) {
      const int first = max((end - 1) & -kPiece, begin);
      prefetch_span(key(first), (end - first) * Kernel::depth() * sizeof(T));
      prefetch_span(value(first), (end - first) * Kernel::columns() * sizeof(T));
      end = first;
    }
  }
};

// The body of both schedules: one split of one group of heads, of which `matrix` is the first.
template <class Kernel>
struct FewQueries {
  using Index = typename Kernel::Index;
  using T = typename Kernel::Operand;
  using Stored = typename Kernel::Stored;
  using Held = QueryKeys<Kernel>;
  using Pair = ResultPair<Kernel>;
  static constexpr int kWarps = Kernel::kThreads / 32;
  static constexpr int kRound = Kernel::kRound;

  static constexpr int keys_made() {
    if constexpr (kChainsRows<Kernel> && kMakesQuery<Kernel>) return Kernel::kMostNew;
    return 1;
  }

  struct Shared {
    PartialAttention<Kernel::columns()> of_warps[kWarps][Pair::kSlots];
    alignas(16) T made[Kernel::kGroup + keys_made()][Kernel::depth()];  // queries, and new keys
  };
  static_assert(sizeof(Shared) <= Kernel::kSharedBytes);

  const Kernel& kernel;
  const Index matrix;
  const int split;
  const KeyRows<Kernel> rows;
  const KeySplits<Kernel> splits{kernel, matrix};
  const KeyRange mine = splits[split];
  // Whether its first key is the one that this step added.
  const bool has_newest = mine.end - 1 == kernel.first_position(matrix);
  const int earlier = count_earlier();  // keys before that one, which this step added too
  const u32 thread;
  Held held{thread};
  // Those of the slot that this thread has the scores of.
  const int head = held.slot() / Kernel::kQueries;
  const Index query = min(Index{held.slot() % Kernel::kQueries}, kernel.queries() - 1);

  DEVICE FewQueries(const Kernel& kernel, Index matrix, int split, const Stored* keys,
                    const Stored* values, u32 thread)
      : kernel(kernel),
        matrix(matrix),
        split(split),
        rows(kernel, matrix, keys, values),
        thread(thread) {}

  DEVICE int count_earlier() const {
    if constexpr (kChainsRows<Kernel>) return has_newest ? kernel.earlier_rows(matrix) : 0;
    return 0;
  }

  // These count keys back from the newest, as `held` does.
  DEVICE bool is_new(int at) const { return has_newest && static_cast<u32>(at) <= earlier; }
  DEVICE int nearest_new(int at) const { return kChainsRows<Kernel> ? min(at, earlier) : 0; }
  DEVICE Index maker_of(int at) const {
    if constexpr (kChainsRows<Kernel>) return matrix - nearest_new(at) * Kernel::kRowHeads;
    return matrix;
  }

  // A thread's rows from `edge` on have the `newer` shift, and those in the page before the
  // `older`.
  struct TwoPages {
    int edge;
    Index newer;
    Index older;
  };

  // Loads one side of a round, whose newest row is `last`, with zeros for those not `wanted`.
  template <int Columns, class Loaded, int Slots, int Packets, class At, class Column>
  DEVICE static void load_rows(Loaded (&to)[Slots][Packets], const Stored* rows, Index stride,
                               int last, TwoPages pages, KeyRange wanted, At at, Column column) {
    // The rest lie at fixed offsets from these.
    const Stored* newer = rows + ((last - at(0) + pages.newer) * stride + column(0));
    const Stored* older = rows + ((last - at(0) + pages.older) * stride + column(0));
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      const Stored* first = last - at(slot) >= pages.edge ? newer : older;
#pragma unroll
      for (int i = 0; i < Packets; ++i) {
        const Stored* from = first + ((at(0) - at(slot)) * stride + column(i) - column(0));
        to[slot][i] = wanted.holds(last - at(slot)) && column(i) < Columns
                          ? load_packet<Kernel, Loaded>(from)
                          : Loaded{};
      }
    }
  }

  DEVICE void load_round(int end, KeyRange wanted) {
    int edge = 0;
    if constexpr (kIsPaged<Kernel>) edge = max(end - 1 - held.first_at(), 0) & -Kernel::kPageKeys;
    const auto newer = page_shift(kernel, matrix, edge);
    const auto older = page_shift(kernel, matrix, max(edge - 1, 0));
    load_rows<Kernel::depth()>(
        held.keys, rows.keys, kernel.key_stride(), end - 1, {edge, newer.key, older.key}, wanted,
        [&](int i) { return held.key_at(i); }, [&](int i) { return held.key_column(i); });
    load_rows<Kernel::columns()>(
        held.values, rows.values, kernel.value_stride(), end - 1, {edge, newer.value, older.value},
        wanted, [&](int i) { return held.value_at(i); },
        [&](int i) { return held.value_column(i); });
  }

  // Loads the first round, but for the new keys if those are not settled.
  DEVICE void begin(bool skips_newest) {
    load_round(mine.end, {mine.begin, mine.end - (skips_newest ? has_newest + earlier : 0)});
  }

  template <class Queries>
  DEVICE Queries own_query(Queries queries) const {
    return queries + (kernel.query_start(matrix + head) + query * kernel.query_stride());
  }

  // Each calls read(packet, from, wanted) for the packets of one row that `begin` skips.
  template <class Row, class Read>
  DEVICE void read_query(Row row, Read read) {
#pragma unroll
    for (int i = 0; i < Held::kQueryPackets; ++i) {
      held.query[i] = {};
      read(held.query[i], row + held.query_column(i), held.query_column(i) < kernel.depth());
    }
  }

  template <class Row, class Read>
  DEVICE void read_new_key(Row key, Read read) {
#pragma unroll
    for (int i = 0; i < Held::kKeyPackets; ++i) {
      read(held.keys[0][i], key + held.key_column(i),
           is_new(held.key_at(0)) && held.key_column(i) < kernel.depth());
    }
  }

  // A thread's first value may be a new one, and in a chain its second too.
  template <int Slot, class Row, class Read>
  DEVICE void read_new_value(Row value, Read read) {
    if constexpr (Slot > 0 && !kChainsRows<Kernel>) return;
#pragma unroll
    for (int i = 0; i < Held::kValuePackets; ++i) {
      read(held.values[Slot][i], value + held.value_column(i),
           is_new(held.value_at(Slot)) && held.value_column(i) < kernel.columns());
    }
  }

  // The last warps compute a query or a new key each, while the first gets the new values.
  template <class GetValue>
  DEVICE void run_prologue(Shared& shared, GetValue get_value) {
    Team<32> team{nullptr, static_cast<int>(thread % 32)};
    const auto new_key = [&](int at) {
      return reinterpret_cast<Stored*>(shared.made[Kernel::kGroup + at]);
    };
    int job = kWarps - 1 - thread / 32;
#pragma unroll 1
    for (; job < Kernel::kGroup; job += kWarps)
      kernel.make_query(team, matrix + job, shared.made[job]);
    if constexpr (kChainsRows<Kernel>) {
#pragma unroll 1
      for (int at = job - Kernel::kGroup; at <= earlier && split == 0; at += kWarps)
        kernel.make_key(team, maker_of(at), at, new_key(at));
    } else if (job == Kernel::kGroup && split == 0) {
      kernel.make_key(team, matrix, new_key(job - Kernel::kGroup));
    }
    get_value();
    sync_threads<Kernel::kThreads>();
    const auto read = []<class Loaded>(Loaded& packet, const void* from, bool wanted) {
      if (wanted) packet = *static_cast<const Loaded*>(from);
    };
    read_query(shared.made[head], read);
    read_new_key(new_key(nearest_new(held.key_at(0))), read);
  }

  // The query and the first round are in hand. A lone split finishes its results.
  template <class Floats>
  DEVICE void attend(Shared& shared, Floats partials) {
    KeyRange seen = mine;
    if constexpr (Kernel::kQueries > 1) {
      seen = keys_of(kernel, kernel.first_position(matrix) + query, kernel.keys());
      seen.begin = max(seen.begin, mine.begin);
    }
#pragma unroll 1
    for (int end = mine.end;;) {
      held.add_round([&](int at, float product) {
        const int key = end - 1 - at;
        const bool is_seen = Kernel::kQueries > 1 ? seen.holds(key) : key >= seen.begin;
        return is_seen ? kernel.score(matrix + head, query, key, product) : -infinity();
      });
      end -= kRound;
      if (end <= mine.begin) break;
      load_round(end, mine);
    }
    held.merge_warp(shared.of_warps[thread / 32]);
    sync_threads<Kernel::kThreads>();
#pragma unroll 1
    for (u32 item = thread; item < Pair::kCount; item += Kernel::kThreads) {
      const Pair pair(kernel, matrix, item);
      PartialPair parts[kWarps];
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        const auto& part = shared.of_warps[i][pair.slot];
        parts[i] = {load<2>(&part.top), load<2>(&part.sums[pair.column])};
      }
      const PartialPair own = merge_parts<Kernel>(parts, kWarps);
      splits.count > 1 ? pair.share(partials, split, own) : pair.finish(own);
    }
  }
};

template <AttentionKernel Kernel, class T>
DEVICE void attention_few_queries(const Kernel& kernel, const typename Kernel::Operand* queries,
                                  const T* keys, const T* values, float* partials, int* tickets) {
  using Stage = FewQueries<Kernel>;
  using Index = typename Kernel::Index;
  auto& shared = shared_memory<typename Stage::Shared>();
  const auto read = []<class Loaded>(Loaded& packet, const void* from, bool wanted) {
    if (wanted) packet = load_packet<Kernel, Loaded>(from);
  };
  start_next_kernel();
  // A cache's lengths, pages and rows from earlier steps are settled for the whole program.
  if constexpr (!Kernel::kLoadsEarly) wait_for_earlier_kernels();
  const Index groups = kernel.matrices() / Kernel::kGroup;
  const Index group = static_cast<Index>(blockIdx.x) % groups;
  Stage stage(kernel, group * Kernel::kGroup, static_cast<Index>(blockIdx.x) / groups, keys, values,
              threadIdx.x);
  constexpr bool kSkipsNewest = Kernel::kLoadsEarly || kMakesQuery<Kernel>;
  if constexpr (!kSkipsNewest) stage.read_query(stage.own_query(queries), read);
  if (stage.split >= stage.splits.count) return wait_for_earlier_kernels();
  stage.begin(kSkipsNewest);
  if (Kernel::kLoadsEarly && Kernel::kPrefetches && own_warp() == Stage::kWarps - 1) {
    const int second_round = stage.mine.end - Kernel::kRound;
    stage.rows.prefetch(max(second_round - Kernel::kRound, stage.mine.begin), second_round);
  }
  const int newest = max(stage.mine.end - 1, 0);
  const T* const new_key = stage.rows.key(newest - stage.nearest_new(stage.held.key_at(0)));
  const T* const new_values[] = {
      stage.rows.value(newest - stage.nearest_new(stage.held.value_at(0))),
      stage.rows.value(newest - stage.nearest_new(stage.held.value_at(1)))};
  const auto read_new_values = [&] {
    stage.template read_new_value<0>(new_values[0], read);
    stage.template read_new_value<1>(new_values[1], read);
  };
  wait_for_earlier_kernels();
  if constexpr (kMakesQuery<Kernel>) {
    stage.run_prologue(shared, read_new_values);
  } else if constexpr (kSkipsNewest) {
    stage.read_query(stage.own_query(queries), read);
    stage.read_new_key(new_key, read);
    read_new_values();
  }
  stage.attend(shared, partials);

  if (stage.splits.count == 1 || !is_last_block(tickets + group, stage.splits.count)) return;
  merge_splits(kernel, stage.matrix, stage.splits.count, 0, 1, [&](auto look) {
    look([&](Vector<float, 2>& to, Index at, bool wanted) {
      if (wanted)
        to = {load_from_other_block(partials + at), load_from_other_block(partials + at + 1)};
    });
  });
}

template <AttentionKernel Kernel, class T>
DEVICE void attention_few_queries(const Kernel& kernel, const T* keys, const T* values,
                                  float* partials, int* tickets) {
  static_assert(kMakesQuery<Kernel>);
  attention_few_queries<Kernel, T>(kernel, nullptr, keys, values, partials, tickets);
}
