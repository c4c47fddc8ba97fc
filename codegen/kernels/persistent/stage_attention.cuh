// Runs attention_few_queries.cuh as a stage of the persistent kernel.
//
// Nothing orders this step's writes to the cache before its reads. So the newest key and value are
// exchanged too, in buffers that are laid out as a page of one position for each row.
#pragma once

#include "attention/attention_few_queries.cuh"
#include "persistent/persistent.cuh"

// Calls visit(matrix, split, splits) for this block's tasks: the splits of each group of heads,
// which are dealt out from the last block down. A row has `kRowGroups` groups, and as many splits
// as its length needs. A whole warp calls it.
template <int Rows, class Kernel, class Visit>
DEVICE void for_splits(const Kernel& kernel, Visit visit) {
  constexpr u32 kGroups = Kernel::kRowGroups;
  constexpr u32 kHeads = kGroups * Kernel::kGroup;
  u32 task = gridDim.x - 1 - blockIdx.x;
  if constexpr (Kernel::kSplits == 1) {
#pragma unroll 1
    for (; task * Kernel::kGroup < kernel.matrices(); task += gridDim.x)
      visit(task * Kernel::kGroup, 0, 1);
    return;
  }
  const int rows = Rows == 1 ? 1 : kernel.matrices() / kHeads;
  const int splits =
      KeySplits<Kernel>(kernel, Rows == 1 ? 0 : min(own_thread() % 32, rows - 1) * kHeads).count;
#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
    const int of_row = Rows == 1 ? splits : __shfl_sync(~0u, splits, row);
    const u32 tasks = kGroups * of_row;
#pragma unroll 1
    for (; task < tasks; task += gridDim.x)
      visit(row * kHeads + task % kGroups * Kernel::kGroup, task / kGroups, of_row);
    task -= tasks;
  }
}

// The blocks of a group's splits share their merge, from the last split down.
template <class Kernel>
DEVICE void receive_splits(const Kernel& kernel, int matrix, int split, int splits,
                           Exchanged<float> partials) {
  merge_splits(kernel, matrix, splits, splits - 1 - split, splits, [&](auto look) {
    receive([&](Poll& poll) {
      look([&](auto& to, auto at, bool wanted) { poll.read(to, partials + at, wanted); });
    });
  });
}

template <class Step, class... Rest>
DEVICE void few_queries_stage(Producer<Step>&, Rest...) {}

template <class Step, class Kernel, class Queries, class T, class Keys, class Values>
DEVICE void few_queries_stage(Workers<Step>& block, const Kernel& kernel, Queries queries,
                              const T* keys, const T* values, Keys new_keys, Values new_values,
                              Exchanged<float> partials) {
  using Stage = FewQueries<Kernel>;
  auto& shared = block.template scratch<typename Stage::Shared>();
  const u32 start = cycles();
  // The last split alone waits only for earlier tasks, so it can merge at once. Where the others
  // help, a block first does all its splits.
  const auto is_merged_by_last = [](int splits) {
    return (Kernel::kSplits <= 8 || splits <= 8) && Stage::Pair::kCount <= kWorkers;
  };
  bool merges_later = false;
  for_splits<Step::kMaxRows>(kernel, [&](int matrix, int split, int splits) {
    Stage stage(kernel, matrix, split, keys, values, own_thread());
    stage.begin(true);
    sync_threads<kWorkers>();
    const auto reader = [](Poll& poll) {
      return [&poll](auto& packet, auto from, bool wanted) { poll.read(packet, from, wanted); };
    };
    const auto value = [&](int slot) {
      return new_values + kernel.new_value_start(stage.maker_of(stage.held.value_at(slot)));
    };
    if constexpr (kMakesQuery<Kernel>) {
      stage.run_prologue(shared, [&] {
        receive([&](Poll& poll) {
          stage.template read_new_value<0>(value(0), reader(poll));
          stage.template read_new_value<1>(value(1), reader(poll));
        });
      });
    } else {
      const auto query = stage.own_query(queries);
      const auto key = new_keys + kernel.new_key_start(stage.maker_of(stage.held.key_at(0)));
      const auto read_first_half = [&](Poll& poll) {
        stage.read_query(query, reader(poll));
        stage.template read_new_value<1>(value(1), reader(poll));
      };
      // A wide head's tagged words would not all fit in registers, so they come in two halves.
      constexpr bool kInHalves = Stage::Held::kQueryPackets > 2;
      if constexpr (kInHalves) receive(read_first_half);
      receive([&](Poll& poll) {
        if constexpr (!kInHalves) read_first_half(poll);
        stage.read_new_key(key, reader(poll));
        stage.template read_new_value<0>(value(0), reader(poll));
      });
    }
    stage.attend(shared, partials);
    if (splits > 1 && !is_merged_by_last(splits)) {
      merges_later |= (splits - 1 - split) * kWorkers < merging_threads<Kernel>(splits);
    } else if (splits > 1 && split == splits - 1) {
      receive_splits(kernel, matrix, split, splits, partials);
    }
  });
  if (merges_later) {
    for_splits<Step::kMaxRows>(kernel, [&](int matrix, int split, int splits) {
      if (splits > 1 && !is_merged_by_last(splits))
        receive_splits(kernel, matrix, split, splits, partials);
    });
  }
  // No task takes less time. An idle block waits, since its polls would delay the others' stores.
  constexpr u32 kLeastCycles = 2000;
  while (cycles() - start < kLeastCycles) continue;
}

template <class Step, class Kernel, class T, class Values>
DEVICE void few_queries_stage(Workers<Step>& block, const Kernel& kernel, const T* keys,
                              const T* values, Values new_values, Exchanged<float> partials) {
  static_assert(kMakesQuery<Kernel>);
  few_queries_stage(block, kernel, nullptr, keys, values, nullptr, new_values, partials);
}
