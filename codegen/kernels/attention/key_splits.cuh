// Cuts the keys of a few queries into splits for several blocks, as flash-decoding does, and merges
// the blocks' results.
//
// A block has a slot for each query of kGroup heads that share their keys, so it reads those once.
// How a row is cut depends on its own length alone, so its bits do not depend on the other rows.
#pragma once

#include "attention/softmax.cuh"

// A short row gets kFillSplits splits, which fill the card if all rows are alike. A long one gets
// more, so that no block takes far longer than the rest. The first split has the newest keys.
template <class Kernel>
struct KeySplits {
  static constexpr int kRound = Kernel::kRound;
  static constexpr int kLongSplit = Kernel::kLongSplit;  // rounds
  KeyRange all;
  int keys_each;
  int count;

  DEVICE KeySplits(const Kernel& kernel, typename Kernel::Index matrix) {
    const auto position = kernel.first_position(matrix);
    all = {keys_of(kernel, position, kernel.keys()).begin,
           keys_of(kernel, position + kernel.queries() - 1, kernel.keys()).end};
    const int rounds = max(ceil_div(all.end - all.begin, kRound), 1);
    keys_each = (Kernel::kSplits == 1 ? rounds : 1) * kRound;
    count = Kernel::kSplits == 1 ? 1 : rounds;
    if (count <= Kernel::kFillSplits) return;  // which spares a short row the divisions
    const int wanted = Kernel::kFillSplits * ceil_div(rounds, Kernel::kFillSplits * kLongSplit);
    const int rounds_each = ceil_div(rounds, min(wanted, Kernel::kSplits));
    keys_each = rounds_each * kRound;
    count = ceil_div(rounds, rounds_each);
  }

  DEVICE KeyRange operator[](int split) const {
    const int end = all.end - split * keys_each;
    return {max(end - keys_each, all.begin), end};
  }
};

// A weighted sum of values, and the softmax that it was weighed against.
template <int Columns>
struct alignas(8) PartialAttention {
  float top;
  float total;
  float sums[Columns];
};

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

// Two columns of one slot's result, which one thread finishes.
template <class Kernel>
struct ResultPair {
  using Index = typename Kernel::Index;
  static constexpr int kSlots = Kernel::kGroup * Kernel::kQueries;
  static constexpr int kCount = kSlots * Kernel::columns() / 2;  // in a block
  const Kernel& kernel;
  Index matrix;  // the group's first
  int slot;
  int column;

  DEVICE ResultPair(const Kernel& kernel, Index matrix, u32 pair)
      : kernel(kernel),
        matrix(matrix),
        slot(kSlots == 1 ? 0 : 2 * pair / Kernel::columns()),
        column(2 * pair - slot * Kernel::columns()) {}

  // Where a split's PartialAttention lies among those of all blocks, in floats.
  DEVICE Index partial_at(int split) const {
    return ((matrix * Kernel::kQueries + slot) * kernel.most_splits() + split) *
           (Kernel::columns() + 2);
  }

  template <class Floats>
  DEVICE void share(Floats partials, int split, const PartialPair& own) const {
    if (column == 0) store(partials + partial_at(split), own.softmax);
    store(partials + (partial_at(split) + 2 + column), own.sums);
  }

  DEVICE void finish(const PartialPair& all) const {
    const Index query = slot % Kernel::kQueries;
    if (query >= kernel.queries()) return;
    const float scale = OnlineSoftmax<Kernel>{all.softmax[0], all.softmax[1]}.normaliser(kernel);
    fetch_and_finish(kernel, matrix + slot / Kernel::kQueries, query, Index{column},
                     Vector<float, 2>{all.sums[0] * scale, all.sums[1] * scale});
  }
};

// A thread merges up to eight splits of a pair, and its neighbours any further ones.
template <class Kernel>
DEVICE int merging_threads(int splits) {
  return ResultPair<Kernel>::kCount << (Kernel::kSplits <= 8 ? 0 : 32 - __clz((splits - 1) / 8));
}

// Merges and finishes one of `shares` shares of a group's results. gather(look) calls look(read)
// until all that read(to, offset, wanted) asks of the partials is there.
template <class Kernel, class Gather>
DEVICE void merge_splits(const Kernel& kernel, typename Kernel::Index matrix, int splits, int share,
                         int shares, Gather gather) {
  using Pair = ResultPair<Kernel>;
  constexpr int kTogether = Kernel::kSplits < 8 ? Kernel::kSplits : 8;
  const int lanes = merging_threads<Kernel>(splits) / Pair::kCount;
  const int doublings = Kernel::kSplits <= 8 ? 0 : 31 - __clz(lanes);
  const int thread = own_thread();
#pragma unroll 1
  for (int item = share * Kernel::kThreads + thread; item / 32 * 32 < Pair::kCount * lanes;
       item += shares * Kernel::kThreads) {
    const Pair pair(kernel, matrix, min(item >> doublings, Pair::kCount - 1));
    const int first = item & (lanes - 1);
    const int count = (splits - first + lanes - 1) >> doublings;
    PartialPair parts[kTogether];
    gather([&](auto read) {
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const auto at = pair.partial_at(first + i * lanes);
        read(parts[i].softmax, at, i < count);
        read(parts[i].sums, at + 2 + pair.column, i < count);
      }
    });
    PartialPair all = merge_parts<Kernel>(parts, count);
    for (int apart = 1; apart < lanes; apart *= 2) {
      const auto theirs = [&](const Vector<float, 2>& own) {
        return Vector<float, 2>{__shfl_xor_sync(~0u, own[0], apart),
                                __shfl_xor_sync(~0u, own[1], apart)};
      };
      all = merge_parts<Kernel, 2>({all, {theirs(all.softmax), theirs(all.sums)}}, 2);
    }
    if (first == 0 && item >> doublings < Pair::kCount) pair.finish(all);
  }
}
