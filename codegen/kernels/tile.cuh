// Tiles in shared memory, as TMA writes them and wgmma reads them.
#pragma once

#include "ptx_hopper.cuh"

// Rows of 64 16-bit values. The 128-byte swizzle shuffles each row's packets by the row's number,
// so that a column of packets lies in eight different banks.
template <int Rows>
struct alignas(1024) Tile {
  unsigned char rows[Rows][128];

  // Tells wgmma of the rows from `row` (a multiple of 8) and the columns from `column`.
  DEVICE u64 descriptor(int row, int column) const {
    constexpr u64 kUnusedStride = u64{1} << 16;
    constexpr u64 kEightRowsApart = u64{1024 / 16} << 32;
    constexpr u64 kSwizzle128 = u64{1} << 62;
    const u32 start = (shared_address(rows) & 0x3ffff) / 16 + (row * 128 + column * 2) / 16;
    return start | kUnusedStride | kEightRowsApart | kSwizzle128;
  }
};

// A ring of stages between the thread that loads them and those that read them. Both sides count
// steps: step s uses stage s % Stages for the (s / Stages)th time.
template <class Stage, int Stages>
struct Pipeline {
  Stage stages[Stages];
  Barrier full[Stages];
  Barrier empty[Stages];

  // For one thread, before a barrier of the whole block.
  DEVICE void init(int readers) {
    for (int i = 0; i < Stages; ++i) {
      barrier_init(full[i], 1);
      barrier_init(empty[i], readers);
    }
    fence_async();
  }

  DEVICE Stage& stage(u32 step) { return stages[step % Stages]; }

  // Waits until the stage is free, and gives the barrier that its loads must report to.
  DEVICE Barrier& acquire(u32 step, int other_bytes = 0) {
    barrier_wait(empty[step % Stages], (step / Stages + 1) % 2);
    barrier_arrive_expecting(full[step % Stages], sizeof(Stage) + other_bytes);
    return full[step % Stages];
  }

  DEVICE void wait(u32 step) { barrier_wait(full[step % Stages], step / Stages % 2); }
  DEVICE void release(u32 step) { barrier_arrive(empty[step % Stages]); }
};

// A matrix's tensor map has three axes: column, row, and where the matrix starts in its buffer, in
// packets. That serves any batch of strided matrices, and both edges read as zeros.
template <int Rows, class Index>
DEVICE void load_matrix_tile(Tile<Rows>& to, const TensorMap& map, Barrier& done, Index start,
                             Index row, int column) {
  load_tile(&to, map, done, column, static_cast<int>(row), static_cast<int>(start / 8));
}
