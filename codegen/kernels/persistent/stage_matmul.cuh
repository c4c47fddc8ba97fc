// Runs matmul_few_rows.cuh as a stage of the persistent kernel, with weights from the ring buffer.
#pragma once

#include "matmul/matmul_few_rows.cuh"
#include "persistent/persistent.cuh"

constexpr int kPacketsApart = kWorkers / 8 * 16;  // bytes of a column, between a thread's packets

template <class Block, class Kernel>
struct WeightsInRing {
  using Stage = FewRows<Kernel>;
  using Ring = typename Block::Ring;
  static constexpr int kChunkPackets = Ring::kChunkBytes / kPacketsApart;
  Block& block;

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

template <class Step, class Kernel, class T>
DEVICE void few_rows_stage(Producer<Step>& producer, const Kernel&, const T* right) {
  producer.wanted = {reinterpret_cast<const char*>(right), Kernel::columns(),
                     Kernel::depth() * sizeof(T), Kernel::kGroups,
                     Kernel::kPackets * kPacketsApart};
}

template <class Step, class Kernel, class T>
DEVICE void few_rows_stage(Workers<Step>& block, const Kernel& kernel, const T*) {
  using Stage = FewRows<Kernel>;
  if (blockIdx.x * Stage::kColumns >= Kernel::columns()) return;
  multiply_few_rows(kernel, WeightsInRing<Workers<Step>, Kernel>{block},
                    block.template scratch<typename Stage::Shared>());
}
