// Finds an attention's queries and keys, where they are packed or paged.
//
// Packed queries are those of several sequences, end to end. A query goes by its number among them
// all, and each sequence has kHeads matrices. Paged keys and values lie in a pool, kPageKeys
// together, and `page_of` reads the sequence's page table. Without pages, those of packed queries
// are packed too. Either way a key goes by its position in its sequence.
#pragma once

#include "base/team.cuh"

template <class Kernel>
constexpr bool kIsPacked = requires {
  Kernel::kHeads;
};

template <class Kernel>
constexpr bool kIsPaged = requires {
  Kernel::kPageKeys;
};

template <class Kernel>
constexpr bool kHasPackedKeys = kIsPacked<Kernel> && !kIsPaged<Kernel>;

// How many rows further on a key and its value lie than their position.
template <class Index>
struct PageShift {
  Index key;
  Index value;
};

template <class Kernel, class Index>
DEVICE PageShift<Index> page_shift(const Kernel& kernel, Index matrix, int key) {
  if constexpr (kIsPaged<Kernel>) {
    const Index page = kernel.page_of(matrix, key);
    const int first = key & -Kernel::kPageKeys;
    return {page * Kernel::kKeyPageRows - first, page * Kernel::kValuePageRows - first};
  } else if constexpr (kHasPackedKeys<Kernel>) {
    const Index first = kernel.first_query(matrix / Kernel::kHeads);
    return {first, first};
  } else {
    return {0, 0};
  }
}

// Up to Queries queries of one matrix. A grid has a block for each of `tiles` in each of `heads`.
template <class Kernel, int Queries>
struct QueryRun {
  using Index = typename Kernel::Index;
  Index matrix;
  Index first_query;
  Index position;  // a query's position in its sequence, less its number
  Index packed_end;

  // Each sequence before it may end in a tile that is partly filled. Some tiles are left empty.
  DEVICE static u32 first_tile(Index first_query, Index sequence) {
    return static_cast<u32>(first_query + sequence * (Queries - 1)) / Queries;
  }

  DEVICE static u32 tiles(const Kernel& kernel) {
    if constexpr (kIsPacked<Kernel>) {
      return first_tile(kernel.queries(), kernel.sequences());
    } else {
      return ceil_div(kernel.queries(), Queries);
    }
  }

  DEVICE static u32 heads(const Kernel& kernel) {
    if constexpr (kIsPacked<Kernel>) {
      return Kernel::kHeads;
    } else {
      return kernel.matrices();
    }
  }

  // A whole warp calls it.
  DEVICE void find(const Kernel& kernel, u32 head, u32 tile) {
    if constexpr (kIsPacked<Kernel>) {
      // Each step cuts the sequences that are left 32 ways. The last shuffle tells the compiler
      // that all lanes agree, which spares registers.
      int sequence = 0;
      for (int left = kernel.sequences(); left > 1;) {
        const int apart = ceil_div(left, 32);
        const int other = sequence + threadIdx.x % 32 * apart;
        const int has_begun =
            other < kernel.sequences() && first_tile(kernel.first_query(other), other) <= tile;
        sequence += (__shfl_sync(~0u, merge_lanes<32>(has_begun, Add()), 0) - 1) * apart;
        left = apart;
      }
      const Index begin = kernel.first_query(sequence);
      matrix = sequence * Kernel::kHeads + head;
      first_query = begin + (tile - first_tile(begin, sequence)) * Queries;
      position = kernel.first_position(matrix) - begin;
      packed_end = kernel.first_query(sequence + 1);
    } else {
      matrix = head;
      first_query = static_cast<Index>(tile) * Queries;
      position = kernel.first_position(matrix);
    }
  }

  // Of the matrix's queries.
  DEVICE Index end(const Kernel& kernel) const {
    return kIsPacked<Kernel> ? packed_end : kernel.queries();
  }

  DEVICE Index key_count(const Kernel& kernel) const {
    return kHasPackedKeys<Kernel> ? position + packed_end : kernel.keys();
  }

  // The position of the query in a row of the tile. Past the end of a packed sequence that is the
  // last query's, since no later key has a page.
  DEVICE Index position_of(int row) const {
    return position +
           (kIsPacked<Kernel> ? min(first_query + row, packed_end - 1) : first_query + row);
  }

  // Whether the rows from this one on are all another sequence's.
  DEVICE bool is_past_end(int row) const {
    return kIsPacked<Kernel> && first_query + row >= packed_end;
  }
};
