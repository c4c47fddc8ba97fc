// Computes attention's backward pass on Hopper's tensor cores, with wgmma and TMA.
//
// Each warpgroup owns 64 rows. A step has up to four products, and each runs during pointwise work
// that does not need it: the second while the weights are made from the first, and the sum for the
// values while the scores' gradients are made from the second.
#pragma once

#include "attention/backward_band.cuh"
#include "base/tile.cuh"

template <class Kernel>
struct WgmmaBackward {
  using T = typename Kernel::Operand;
  using Band = BackwardBand<Kernel, T>;
  static constexpr int kOthers = Kernel::kTileOthers;

  // Queries and incoming gradients, or keys and values, in parts of 64 columns.
  template <int Rows, bool OfKeys>
  struct Side {
    Tile<Rows> factors[ceil_div(Kernel::depth(), 64)];
    Tile<Rows> carried[ceil_div(Kernel::columns(), 64)];

    template <class Index>
    DEVICE void start_fill(const Kernel& kernel, Index matrix, int row, Barrier& full,
                           const SideOperands<const TensorMap&> maps) {
      const auto load = [&](auto& parts, const TensorMap& map, MatrixPlace at) {
        for (int part = 0; part < sizeof(parts) / sizeof(parts[0]); ++part)
          load_tile(&parts[part], map, full, 64 * part, at.inner, row, at.outer);
      };
      if (OfKeys) {
        load(factors, maps.factors, {kernel.key_inner(matrix), kernel.key_outer(matrix)});
        load(carried, maps.carried, {kernel.value_inner(matrix), kernel.value_outer(matrix)});
      } else {
        load(factors, maps.factors, {kernel.query_inner(matrix), kernel.query_outer(matrix)});
        load(carried, maps.carried, {kernel.incoming_inner(matrix), kernel.incoming_outer(matrix)});
      }
    }
  };
  using Stage = Side<kOthers, !Kernel::kRowsAreKeys>;
  struct Shared {
    Side<Kernel::kTileRows, Kernel::kRowsAreKeys> own;
    Pipeline<Stage, Kernel::kStages> ring;
  };

  template <int Columns, class Own, class Others>
  DEVICE static void start_products(typename Band::Pairs& products, const Own* own, int first_row,
                                    const Others* others) {
#pragma unroll
    for (int k = 0; k < Columns; k += 16) {
      wgmma(products, own[k / 64].descriptor(first_row, k % 64),
            others[k / 64].descriptor(0, k % 64), k > 0, T{});
    }
    wgmma_commit();
  }

  template <int Parts, class Others>
  DEVICE static void start_sums(float (&sums)[Parts][32], const typename Band::Packed& pairs,
                                const Others* others) {
    pin_all(sums);
    wgmma_fence();
#pragma unroll
    for (int other = 0; other < kOthers; other += 16) {
#pragma unroll
      for (int part = 0; part < Parts; ++part) {
        wgmma_from_registers(sums[part], pairs[other / 16].parts[0],
                             others[part].descriptor(other, 0), T{});
      }
    }
    wgmma_commit();
  }

  template <int Parts>
  DEVICE static void pin_all(float (&sums)[Parts][32]) {
#pragma unroll
    for (int part = 0; part < Parts; ++part) pin(sums[part]);
  }

  // Calls `meanwhile` once the first products are under way.
  template <class Meanwhile>
  DEVICE static void add_step(Band& band, const Shared& shared, const Stage& stage, int first_row,
                              int first_other, const MaskOfRows<kOthers>& mask,
                              Meanwhile meanwhile) {
    typename Band::Pairs products, of_weights;
    typename Band::Packed weights, of_scores;
    wgmma_fence();
    start_products<Kernel::depth()>(products, shared.own.factors, first_row, stage.factors);
    if constexpr (Kernel::kThroughScores)
      start_products<Kernel::columns()>(of_weights, shared.own.carried, first_row, stage.carried);
    meanwhile();
    wgmma_wait<Kernel::kThroughScores ? 1 : 0>();
    pin(products);
    band.weigh(products, weights, first_other, mask);
    if constexpr (Kernel::kForValues) start_sums(band.of_values, weights, stage.carried);
    if constexpr (Kernel::kThroughScores) {
      wgmma_wait<Kernel::kForValues ? 1 : 0>();
      pin(of_weights);
      band.differentiate(products, of_weights, of_scores);
      start_sums(band.of_rows, of_scores, stage.factors);
    }
    wgmma_wait<0>();
    if constexpr (Kernel::kThroughScores) pin_all(band.of_rows);
    if constexpr (Kernel::kForValues) pin_all(band.of_values);
  }
};

// It reads its operands only through their maps.
template <BackwardKernel Kernel, class T>
DEVICE void attention_backward_wgmma(const Kernel& kernel, const T*, const T*, const T*, const T*,
                                     const TensorMap& query_map, const TensorMap& key_map,
                                     const TensorMap& incoming_map, const TensorMap& value_map) {
  using Group = WgmmaBackward<Kernel>;
  using Shared = typename Group::Shared;
  constexpr int kWarps = Kernel::kThreads / 32;
  static_assert(sizeof(Shared) <= Kernel::kSharedBytes);
  start_next_kernel();
  const int warp = own_warp();
  Shared& shared = shared_memory<Shared>();
  const bool loads = warp == kWarps - 4;
  if (loads && elect_one()) shared.ring.init(1, kWarps);
  wait_for_earlier_kernels();

  const BackwardTile<Kernel> tile(kernel);
  const SideOperands<const TensorMap&> by_query{query_map, incoming_map};
  const SideOperands<const TensorMap&> by_key{key_map, value_map};
  const auto load_step = [&](int step, bool with_own) {
    if (!loads || step >= tile.steps || !elect_one()) return;
    auto& stage = shared.ring.stage(step);
    Barrier& full = shared.ring.acquire(step, sizeof(stage) + with_own * sizeof(shared.own));
    if (with_own) {
      shared.own.start_fill(kernel, tile.matrix, tile.first_row, full,
                            Kernel::kRowsAreKeys ? by_key : by_query);
    }
    stage.start_fill(kernel, tile.matrix, tile.first_other(step), full,
                     Kernel::kRowsAreKeys ? by_query : by_key);
  };
  for (int step = 0; step < Kernel::kStages; ++step) load_step(step, step == 0);
  __syncthreads();

  const int first_row = warp / 4 * 64;
  const auto mask = tile.mask_of_rows(first_row, 64);
  typename Group::Band band(tile, warp, &shared + 1);
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    const int first_other = tile.first_other(step);
    const auto prepare = [&] {
      if (step > 0) load_step(step - 1 + Kernel::kStages, false);
      __syncwarp();
      band.statistics.advance(tile, step);
    };
    shared.ring.wait(step);
    if (mask.keeps_some(first_other)) {
      Group::add_step(band, shared, shared.ring.stage(step), first_row, first_other, mask, prepare);
    } else {
      prepare();
    }
    if (threadIdx.x % 32 == 0) shared.ring.release(step);
  }
  band.finish();
}
