// Holds tiles in shared memory, as TMA writes them and wgmma reads them.
#pragma once

#include "base/ptx_hopper.cuh"

// Rows of 64 16-bit values. The 128-byte swizzle shuffles each row's packets by the row's number,
// so that a column of packets lies in eight different banks.
template <int Rows>
struct alignas(1024) Tile {
  unsigned char rows[Rows][128];

  DEVICE Packet& packet(int row, int i) {
    return reinterpret_cast<Packet*>(rows[row])[i ^ row % 8];
  }

  // Tells wgmma of the rows from `row` (a multiple of 8) and the columns from `column`, of the tile
  // that lies some bytes `further` on.
  DEVICE u64 descriptor(int row, int column, u32 further = 0) const {
    constexpr u32 kUnusedStride = 1 << 16;
    constexpr u64 kEightRowsApart = u64{1024 / 16} << 32;
    constexpr u64 kSwizzle128 = u64{1} << 62;
    const u32 start = (shared_address(rows) & 0x3ffff) / 16 + (row * 128 + column * 2) / 16;
    return (start + kUnusedStride + further / 16) | kEightRowsApart | kSwizzle128;
  }

  // The same for a tile that may be transposed. Each 64 rows of such a one are stored as a square
  // with a row for each column, and wgmma is told how far apart the squares are.
  template <bool Transposed>
  DEVICE u64 operand(int row, int column, u32 further) const {
    constexpr u64 kToSquaresApart = u64{64 * 128 / 16 - 1} << 16;
    return Transposed ? descriptor(row + column, 0, further) + kToSquaresApart
                      : descriptor(row, column, further);
  }
};

// A ring of stages between the threads that load them and those that read them.
template <class Stage, int Stages>
struct Pipeline {
  Stage stages[Stages];
  Barrier full[Stages];
  Barrier empty[Stages];

  // Both sides count steps: step s uses stage s % Stages for the (s / Stages)th time. A short step
  // has no time to divide, so a loop counts with `next`.
  struct Step {
    u32 slot;
    u32 parity;

    DEVICE Step(u32 step) : slot(step % Stages), parity(step / Stages % 2) {}
    DEVICE void next() {
      parity ^= slot == Stages - 1;
      slot = slot == Stages - 1 ? 0 : slot + 1;
    }
  };

  // For one thread, before a barrier of the whole block.
  DEVICE void init(int writers, int readers) {
    for (int i = 0; i < Stages; ++i) {
      barrier_init(full[i], writers);
      barrier_init(empty[i], readers);
    }
    fence_async();
  }

  DEVICE Stage& stage(Step step) { return stages[step.slot]; }
  DEVICE void await_empty(Step step) { barrier_wait(empty[step.slot], step.parity ^ 1); }

  // Waits until the stage is free, and gives the barrier that so many bytes must report to.
  DEVICE Barrier& acquire(Step step, int bytes) {
    await_empty(step);
    barrier_arrive_expecting(full[step.slot], bytes);
    return full[step.slot];
  }

  DEVICE void wait(Step step) { barrier_wait(full[step.slot], step.parity); }
  DEVICE void release(Step step) { barrier_arrive(empty[step.slot]); }
};

// Where a matrix lies in its tensor map, whose axes are column, inner, row and outer. The inner
// axis counts matrices that lie side by side in the same rows, as heads do, and the outer axis
// those that follow one another. Both edges of a matrix read as zeros.
struct MatrixPlace {
  int inner;
  int outer;

  DEVICE MatrixPlace(i64 inner, i64 outer)
      : inner(static_cast<int>(inner)), outer(static_cast<int>(outer)) {}
};
