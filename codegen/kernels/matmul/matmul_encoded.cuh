// Runs matmul_wgmma.cuh on a weight that is stored in 8 or 4 bits, for over 64 rows.
//
// Only the loader differs. A whole warpgroup copies the codes to shared memory, some steps ahead,
// and decodes them into the ring. One of its threads also feeds the left operand by TMA.
#pragma once

#include "matmul/encoded.cuh"
#include "matmul/matmul_wgmma.cuh"

template <class Kernel>
struct EncodedMatmul : WgmmaMatmul<Kernel> {
  using Base = WgmmaMatmul<Kernel>;
  using Index = typename Kernel::Index;
  static constexpr int kAhead = Kernel::kStepsOfCodes;
  struct Shared {
    typename Base::Ring ring;
    CodeSlab<Kernel, Base::kColumns, 64, 128> slabs[kAhead];
  };

  // The step whose codes are copied next.
  struct Cursor {
    int turn;
    int k;
    Corner<Index> corner;
  };

  // Every call commits a group, even an empty one, so that copy_wait can count them.
  DEVICE void start_copy(Cursor& next, int slab, const i8* right) {
    if (this->tile_of(next.turn) < this->tiles) {
      Encoded<Kernel> weight{right};
      weight += this->kernel.right_start(next.corner.matrix);
      shared_memory<Shared>().slabs[slab].start_fill(
          weight, next.corner.column, next.k,
          [](int place) { return Base::Epilogue::dealt(place); });
      next.k += 64;
      if (next.k >= Kernel::depth()) next = {next.turn + 1, 0, this->corner_at(next.turn + 1)};
    }
    copy_commit();
  }

  DEVICE void feed_both(const TensorMap& left, const i8* right) {
    Cursor next{0, 0, this->corner_at(0)};
#pragma unroll 1
    for (int slab = 0; slab < kAhead; ++slab) start_copy(next, slab, right);
    wait_for_earlier_kernels();
    const bool feeds_left = own_warp() % 4 == 0;
    auto& ring = this->ring;
    int slab = 0;
    this->template feed<1>([&](auto step, Corner<Index> corner, int k, int) {
      ring.await_empty(step);
      if (feeds_left && elect_one()) this->load_left(step, corner, k, left);
      copy_wait<kAhead - 1>();
      shared_memory<Shared>().slabs[slab].decode(
          [&](int line, int i) -> Packet& { return ring.stage(step).right.packet(line, i); });
      fence_async();
      __syncwarp();
      if (elect_one()) barrier_arrive(ring.full[step.slot]);
      start_copy(next, slab, right);
      slab = slab == kAhead - 1 ? 0 : slab + 1;
    });
  }
};

template <WgmmaMatmulKernel Kernel>
DEVICE void matmul_encoded(const Kernel& kernel, const TensorMap& left, const i8* right) {
  using Matmul = EncodedMatmul<Kernel>;
  static_assert(sizeof(typename Matmul::Shared) <= Kernel::kSharedBytes && !Kernel::kPairs);
  Matmul matmul{{kernel}};
  start_next_kernel();
  const int warp = own_warp();
  if (warp == 0 && elect_one()) matmul.ring.init(1 + 4, matmul.kSharers);
  if (warp == 1 && elect_one()) prefetch_map(left);
  __syncthreads();

  if (warp >= 4 * Matmul::kWarpgroups) {
    lower_registers<56>();
    matmul.feed_both(left, right);
  } else {
    raise_registers<224>();
    wait_for_earlier_kernels();
    matmul.consume(matmul, warp / 4);
  }
}
