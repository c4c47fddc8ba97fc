// Runs attention_one_query.cuh as a stage of the persistent kernel.
//
// Nothing orders this step's writes to the cache before its reads. So the newest key and value are
// exchanged too, in buffers that are laid out as a page of one position for each row.
#pragma once

#include "attention/attention_one_query.cuh"
#include "persistent/persistent.cuh"

// A block takes its tasks in order, so the last split can wait for the others and merge them.
template <class Kernel>
DEVICE PartialPair receive_splits(const OneQuery<Kernel>& stage, Exchanged<float> partials) {
  PartialPair parts[Kernel::kSplits];
  receive([&](Poll& poll) {
#pragma unroll
    for (int i = 0; i < Kernel::kSplits; ++i) {
      const Exchanged<float> part = partials + stage.partial_at(i);
      poll.read(parts[i].softmax, part, i < stage.splits);
      poll.read(parts[i].sums, part + (2 + stage.column), i < stage.splits);
    }
  });
  return merge_parts<Kernel>(parts, stage.splits);
}

template <class Step, class... Rest>
DEVICE void one_query_stage(Producer<Step>&, Rest...) {}

template <class Step, class Kernel, class Queries, class T, class Keys, class Values>
DEVICE void one_query_stage(Workers<Step>& block, const Kernel& kernel, Queries queries,
                            const T* keys, const T* values, Keys new_keys, Values new_values,
                            Exchanged<float> partials) {
  using Stage = OneQuery<Kernel>;
  const u32 start = cycles();
  block.for_tasks(kernel.matrices() * Kernel::kSplits, [&](Task task) {
    Stage stage(kernel, task.index, keys, values);
    stage.find_keys();
    if (stage.split >= stage.splits) return;
    stage.load_settled();
    const auto reader = [](Poll& poll) {
      return [&poll](Packet& packet, auto from, bool wanted) { poll.read(packet, from, wanted); };
    };
    if constexpr (kMakesQuery<Kernel>) {
      const auto value = new_values + kernel.new_value_start(stage.matrix);
      stage.run_prologue(&task.shared<typename Stage::Partial>(), [&] {
        receive([&](Poll& poll) { stage.read_new_value(value, reader(poll)); });
      });
    } else {
      const auto query = queries + kernel.query_start(stage.matrix);
      const auto key = new_keys + kernel.new_key_start(stage.matrix);
      const auto value = new_values + kernel.new_value_start(stage.matrix);
      // A wide head's tagged words would not all fit in registers, so its query comes first.
      constexpr bool kQueryFirst = Stage::Held::kKeyPackets > 2;
      if constexpr (kQueryFirst)
        receive([&](Poll& poll) { stage.read_query(query, reader(poll)); });
      receive([&](Poll& poll) {
        if constexpr (!kQueryFirst) stage.read_query(query, reader(poll));
        stage.read_new_key(key, reader(poll));
        stage.read_new_value(value, reader(poll));
      });
    }

    PartialPair all = stage.attend(&task.shared<typename Stage::Partial>());
    if (!stage.has_column()) return;
    if (stage.splits > 1) {
      stage.share(partials, all);
      if (stage.split + 1 < stage.splits) return;
      all = receive_splits(stage, partials);
    }
    stage.finish(all);
  });
  // No task takes less time. An idle block waits, since its polls would delay the others' stores.
  constexpr u32 kLeastCycles = 2000;
  while (cycles() - start < kLeastCycles) continue;
}

template <class Step, class Kernel, class T, class Values>
DEVICE void one_query_stage(Workers<Step>& block, const Kernel& kernel, const T* keys,
                            const T* values, Values new_values, Exchanged<float> partials) {
  static_assert(kMakesQuery<Kernel>);
  one_query_stage(block, kernel, nullptr, keys, values, nullptr, new_values, partials);
}
