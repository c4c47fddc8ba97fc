// Streams the persistent kernel's weights through shared memory, ahead of the stages that use them.
//
// Weights depend on no other stage, so the producer warp runs ahead and copies them into a ring
// buffer, in the order of their use: by TMA, or on a card without it by cp.async. A chunk is a
// stretch of K from each of 8 columns.
#pragma once

#include "base/ptx_copy.cuh"
#include "base/ptx_grid.cuh"
#include "base/ptx_hopper.cuh"
#include "base/vector.cuh"

// A block's tasks in a matmul whose depth is cut into `parts`. It takes the parts `first_part`,
// `first_part + parts_apart` and so on, and likewise the sets of columns.
struct Tasks {
  int parts;
  int first_part;
  int parts_apart;
  int first_set;
  int sets_apart;
};

template <class Kernel>
DEVICE Tasks own_tasks() {
  constexpr u32 kParts = Kernel::kParts;
  const bool is_small = kParts > 1 && gridDim.x < kParts;
  const int crews = is_small ? 1 : gridDim.x / kParts;
  const int crew = is_small ? 0 : blockIdx.x / kParts;
  const int first_part = kParts == 1 || crew < crews ? blockIdx.x % kParts : kParts;
  return {kParts, first_part, static_cast<int>(is_small ? gridDim.x : kParts), crew, crews};
}

// One matmul's weights, and the order in which a block takes them. See matmul_few_rows.cuh.
struct Weights {
  const char* start = nullptr;
  int columns = 0;
  int part_bytes = 0;   // of each column
  int scale_bytes = 0;  // that follow each column's parts
  int groups = 0;       // of 8 columns, that a block takes at once
  int round_bytes = 0;  // of each column, that it takes at once
  Tasks tasks = {};

  DEVICE int column_bytes() const { return part_bytes * tasks.parts + scale_bytes; }
};

template <int Slots, int ChunkBytes, bool BulkCopies>
struct WeightRing {
  static constexpr int kSlots = Slots;
  static constexpr int kChunkBytes = ChunkBytes;  // of each column
  // The padding puts neighbouring columns in different banks.
  using Chunk = char[8][ChunkBytes + 64];

  struct Place {
    int slot = 0;
    int parity = 0;  // the mbarrier phase, which flips on each lap of the ring

    DEVICE Place after(int chunks) const {
      const bool wraps = slot + chunks >= Slots;
      return {slot + chunks - (wraps ? Slots : 0), parity ^ wraps};
    }
  };

  alignas(128) Chunk chunks[Slots];
  Barrier filled[Slots];
  Barrier emptied[Slots];

  DEVICE void init(int warps) {
    for (int slot = 0; slot < Slots; ++slot) {
      barrier_init(filled[slot], BulkCopies ? 1 : 32);
      barrier_init(emptied[slot], warps);
    }
    if constexpr (BulkCopies) fence_async();
  }

  // Each worker warp consumes every chunk, in order. While read() runs, the next `count` chunks are
  // in the ring. One lane waits for each, so that the waits overlap.
  template <class Read>
  DEVICE void take(Place& next, int count, Read read) {
    const int lane = threadIdx.x % 32;
    const Place mine = next.after(min(lane, count - 1));
    barrier_wait(filled[mine.slot], mine.parity);
    __syncwarp();
    read();
    __syncwarp();
    if (lane < count) barrier_arrive(emptied[mine.slot]);
    next = next.after(count);
  }
};

// The producer warp's side of the ring. Polls queue behind copies and then take several times as
// long, so it paces the copies evenly over the step's predicted time. Once a matmul has asked for
// more than the ring holds, its stage must have begun and nobody polls, so copies go at full speed.
template <class Step, class Ring>
struct WeightStream {
  static constexpr int kBurst = 4;    // columns that go with no pause between them
  static constexpr int kSlack = 600;  // cycles of lost time that are made up
  Ring& ring;
  typename Ring::Place next;
  typename Ring::Place oldest;  // the oldest copy that may still be in flight
  int on_their_way = 0;
  u32 paced_chunks = 0;  // in this step
  u32 between_bursts = 0;
  u32 due = cycles();

  // Sets the pace from this step's chunks. A launch's first step is unpaced: its ring starts empty.
  DEVICE void end_step() {
    between_bursts = Step::kPacedCycles / (8 / kBurst) / max(paced_chunks, 1u);
    paced_chunks = 0;
  }

  DEVICE void limit_to(int most) {
#pragma unroll 1
    for (; on_their_way > most; --on_their_way, oldest = oldest.after(1))
      barrier_wait(ring.filled[oldest.slot], oldest.parity);
  }

  // The clock may jump while another process has the GPU, so only a time just ahead is waited for.
  DEVICE void pause() {
    while (due - cycles() <= between_bursts) continue;
    const u32 now = cycles();
    due = (now - due > kSlack ? now - kSlack : due) + between_bursts;
  }

  // `copied` chunks of this matmul came before. Columns past the last repeat it.
  DEVICE void copy_chunk(const Weights& weights, int first_column, int offset, int bytes,
                         int copied) {
    const int column = min(first_column, weights.columns - 1);
    const int column_bytes = weights.column_bytes();
    const char* from = weights.start + i64{column} * column_bytes + offset;
    const auto column_at = [&](int i) {
      return from + static_cast<u32>(min(i, weights.columns - 1 - column) * column_bytes);
    };
    const auto copy_columns = [&](int first, int count, bool once) {
      if constexpr (Step::kBulkCopies) {
        if (!elect_one()) return;
        if (first == 0) barrier_arrive_expecting(ring.filled[next.slot], 8 * bytes);
#pragma unroll
        for (int i = first; i < first + count; ++i)
          load_bytes(ring.chunks[next.slot][i], column_at(i), bytes, ring.filled[next.slot], once);
      } else {
        const int own = threadIdx.x % 32 * 16;
#pragma unroll
        for (int i = first; i < first + count; ++i) {
#pragma unroll
          for (int at = 0; at < Ring::kChunkBytes; at += 32 * 16) {
            if (own + at < bytes)
              copy_weights_async(&ring.chunks[next.slot][i][own] + at, column_at(i) + own + at,
                                 once);
          }
        }
        if (first + count == 8) barrier_arrive_after_copies(ring.filled[next.slot]);
      }
    };
    const bool is_paced = copied < Step::kSlots;
    paced_chunks += is_paced;
    limit_to((is_paced ? Step::kInFlight : Step::kInFlightAlone) - 1);
    barrier_wait(ring.emptied[next.slot], next.parity ^ 1);
    // One warp can barely start copies as fast as memory delivers them. Constant arguments take
    // most of the instructions out of each, so the three cases stay apart.
    if (is_paced) {
#pragma unroll
      for (int first = 0; first < 8; first += kBurst) {
        pause();
        copy_columns(first, kBurst, true);
      }
    } else if (copied % Step::kKeptOneIn != 0) {
      copy_columns(0, 8, true);
    } else {
      copy_columns(0, 8, false);  // these stay in L2
    }
    next = next.after(1);
    ++on_their_way;
  }

  DEVICE void copy(const Weights& weights) {
    const Tasks& tasks = weights.tasks;
    const int width = 8 * weights.groups;
    int copied = 0;
#pragma unroll 1
    for (int part = tasks.first_part; part < tasks.parts; part += tasks.parts_apart) {
#pragma unroll 1
      for (int first = tasks.first_set * width; first < weights.columns;
           first += tasks.sets_apart * width)
        copy_set(weights, first, part * weights.part_bytes, copied);
    }
  }

  // Workers read a set's scales themselves.
  DEVICE static void prefetch_scales(const Weights& weights, int first) {
    const int last = min(first + 8 * weights.groups, weights.columns);
#pragma unroll 1
    for (int column = first + threadIdx.x % 32; column < last; column += 32) {
      const char* end = weights.start + i64{column + 1} * weights.column_bytes();
#pragma unroll 1
      for (int back = weights.scale_bytes; back > 0; back -= 32) prefetch_to_l2(end - back);
    }
    __syncwarp();
  }

  DEVICE void copy_set(const Weights& weights, int first, int start, int& copied) {
    if (weights.scale_bytes > 0) prefetch_scales(weights, first);
    const int last = start + weights.part_bytes;
#pragma unroll 1
    for (int round = start; round < last; round += weights.round_bytes) {
      const int end = min(round + weights.round_bytes, last);
#pragma unroll 1
      for (int column = first; column < first + 8 * weights.groups; column += 8) {
#pragma unroll 1
        for (int offset = round; offset < end; offset += Ring::kChunkBytes)
          copy_chunk(weights, column, offset, min(end - offset, Ring::kChunkBytes), copied++);
      }
    }
  }
};
