// Runs matmul_few_rows.cuh as a stage of the persistent kernel, with weights from the ring buffer.
//
// Every block needs all of its rows, which for a deep matmul of several is more to read than the
// weights. So such a depth is cut into kParts (split-K). A block then takes one part of more
// columns, and afterwards adds up the parts of a few.
#pragma once

#include "matmul/matmul_few_rows.cuh"
#include "persistent/persistent.cuh"

constexpr int kPacketsApart = kWorkers / 8 * 16;  // bytes of a column, between a thread's packets

template <class Block, class Kernel>
struct WeightsInRing {
  using Stage = FewRows<Kernel>;
  using Ring = typename Block::Ring;
  static constexpr int kChunkPackets = Ring::kChunkBytes / kPacketsApart;
  // Registers do not hold several rows, a set of codes and their scales at once.
  static constexpr bool kLoadsFirst = Stage::kPiecesEach == 1 || Stage::kRows < 4;
  Block& block;
  typename Stage::Weight weight;  // for its scales, which the producer brings into L2
  int first_set;
  int sets_apart;

  static constexpr int kMostChunks = ceil_div(Stage::kPackets, kChunkPackets);  // of a group
  static_assert(Stage::kGroups * kMostChunks <= Ring::kSlots);

  // Takes the chunks in the order of WeightStream::copy, which sends none past a column's end.
  DEVICE void load_weights(Stage& stage, typename Kernel::Index, int round) {
    const int packets_left = ceil_div(Stage::kDepth, Stage::kStride) - round * Stage::kPackets;
    const int chunks = min(ceil_div(packets_left, kChunkPackets), kMostChunks);
    const int offset = (stage.warp * 4 + stage.part) * 16;
    Ring& ring = block.shared.ring;
    ring.take(block.next_chunk, Stage::kGroups * chunks, [&] {
#pragma unroll
      for (int group = 0; group < Stage::kGroups; ++group) {
#pragma unroll
        for (int packet = 0; packet < Stage::kPackets; ++packet) {
          const int slot = block.next_chunk.after(group * chunks + packet / kChunkPackets).slot;
          const char* from =
              &ring.chunks[slot][stage.quad][packet % kChunkPackets * kPacketsApart + offset];
          const bool exists = Stage::in_depth(stage.depth_of(round, packet));
          stage.weights[group][packet] = exists ? *reinterpret_cast<const Packet*>(from) : Packet{};
        }
      }
    });
  }

  DEVICE void wait_for_inputs() const { sync_threads<kWorkers>(); }
};

template <class Step, class Kernel, class T, class... Rest>
DEVICE void few_rows_stage(Producer<Step>& producer, const Kernel&, const T* right, Rest...) {
  using Weight = typename FewRows<Kernel>::Weight;
  producer.wanted = {reinterpret_cast<const char*>(right),
                     Kernel::columns(),
                     Kernel::depth() / Weight::kPerPacket * 16,
                     Weight::kGroupBytes,
                     Kernel::kGroups,
                     Kernel::kPackets * kPacketsApart,
                     own_tasks<Kernel>()};
}

template <class Step, class Kernel>
DEVICE void multiply_sets(Workers<Step>& block, const Kernel& kernel,
                          const typename Kernel::Weight* right, int part, const Tasks& tasks) {
  using Stage = FewRows<Kernel>;
  typename Stage::Weight weight{right};
  weight += part * Kernel::depth();
  if (tasks.first_set * Stage::kColumns >= Kernel::columns()) return;
  multiply_few_rows(
      kernel,
      WeightsInRing<Workers<Step>, Kernel>{block, weight, tasks.first_set, tasks.sets_apart},
      block.template scratch<typename Stage::Shared>());
}

template <class Step, class Kernel, class T>
DEVICE void few_rows_stage(Workers<Step>& block, const Kernel& kernel, const T* right) {
  multiply_sets(block, kernel, right, 0, own_tasks<Kernel>());
}

// One part of a matmul, whose sums go to `partials`. The whole has `depth()` in each part, and a
// row for each part of each of its own.
template <class Whole>
struct PartOf : Whole {
  using Index = typename Whole::Index;
  int part;
  Exchanged<float> partials;

  DEVICE Exchanged<float> sums_at(int of_part, Index row, Index column) const {
    return partials + ((row * Whole::kParts + of_part) * Whole::columns() + column);
  }

  template <class Team>
  DEVICE void process(Team& team, Index row, typename Whole::Operand* staged) const {
    Whole::process(team, row * Whole::kParts + part, staged);
  }

  struct Fetched {};
  DEVICE void fetch_settled(Fetched&, Index, Index, Index) const {}
  DEVICE void fetch_fresh(Fetched&, Index, Index, Index) const {}
  template <class Sums>
  DEVICE void finish(Fetched, Index, Index row, Index column, const Sums& sums) const {
    store(sums_at(part, row, column), sums);
  }
};

template <class Step, class Kernel, class T>
DEVICE void few_rows_stage(Workers<Step>& block, const Kernel& kernel, const T* right,
                           Exchanged<float> partials) {
  using Index = typename Kernel::Index;
  using Sums = Vector<float, Kernel::kWidth>;
  const Tasks tasks = own_tasks<Kernel>();
  PartOf<Kernel> one{kernel, tasks.first_part, partials};
#pragma unroll 1
  for (; one.part < Kernel::kParts; one.part += tasks.parts_apart)
    multiply_sets(block, one, right, one.part, tasks);

  // Warps take runs of results, one from each block in turn.
  constexpr u32 kRuns = Kernel::columns() / Kernel::kWidth;
  const u32 thread = own_thread();
#pragma unroll 1
  for (u32 run = (thread / 32 * gridDim.x + blockIdx.x) * 32 + thread % 32;
       run < kernel.rows() * kRuns; run += gridDim.x * kWorkers) {
    const Index row = run / kRuns;
    const Index column = run % kRuns * Kernel::kWidth;
    const auto fetched = fetch(kernel, Index{0}, row, column);
    Sums parts[Kernel::kParts];
    receive([&](Poll& poll) {
#pragma unroll
      for (int i = 0; i < Kernel::kParts; ++i) poll.read(parts[i], one.sums_at(i, row, column));
    });
    Sums sums;
#pragma unroll
    for (int lane = 0; lane < Kernel::kWidth; ++lane)
      sums[lane] = merge_tree<Kernel::kParts>([&](int i) { return parts[i][lane]; }, Add());
    kernel.finish(fetched, 0, row, column, sums);
  }
}
