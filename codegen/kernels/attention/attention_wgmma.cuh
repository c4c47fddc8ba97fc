// Computes attention on Hopper's tensor cores, with wgmma and TMA.
//
// Each warpgroup owns 64 queries of one head and walks their keys kTileKeys at a time: a product
// for the scores, the online softmax in registers, and a product with the values. Nothing orders
// the warpgroups of a multiprocessor, so one's softmax runs while another's products do.
//
// With few heads, the longest walk is the whole time. Then kWays warpgroups have the same queries,
// take turns on the tiles of keys, and add up their sums at the end.
//
// TMA converts nothing. So FP8 comes through the ring as it is, and is widened into one more stage.
#pragma once

#include "attention/query_band.cuh"
#include "base/ptx_narrow.cuh"
#include "base/tile.cuh"

template <class Kernel>
struct WgmmaAttention {
  using T = typename Kernel::Operand;
  using Band = QueryBand<Kernel>;
  using Scores = typename Band::Scores;
  static constexpr int kKeys = Kernel::kTileKeys;
  static constexpr int kWayThreads = Kernel::kThreads / Kernel::kWays;
  static constexpr int kKeyParts = ceil_div(Kernel::depth(), 64);
  static constexpr int kValueParts = ceil_div(Kernel::columns(), 64);

  struct Stage {
    Tile<kKeys> keys[kKeyParts];
    Tile<kKeys> values[kValueParts];
  };
  struct Codes {
    Tile<kKeys> keys[ceil_div(kKeyParts, 2)];
    Tile<kKeys> values[ceil_div(kValueParts, 2)];
  };
  struct DirectShared {
    Tile<Kernel::kTileQueries> queries[kKeyParts];
    Pipeline<Stage, Kernel::kStages> ring;
  };
  struct WideningShared {
    Tile<Kernel::kTileQueries> queries[kKeyParts];
    Stage widened;
    Pipeline<Codes, Kernel::kStages> ring;
  };
  using Shared = typename Either<kWidens<Kernel>, WideningShared, DirectShared>::Type;

  // Neighbouring threads take neighbouring rows, which the swizzle puts in different banks.
  template <int Parts>
  DEVICE static void widen_tiles(Tile<kKeys> (&to)[Parts], Tile<kKeys>* from) {
    constexpr int kAtOnce = kWayThreads / kKeys;  // packets of a row
    const u32 thread = own_thread() % kWayThreads;
    const int row = thread % kKeys;
#pragma unroll
    for (int first = 0; first < 4 * Parts; first += kAtOnce) {
      const int i = first + thread / kKeys;
      const Packet codes = from[first / 8].packet(row, i % 8);
      to[first / 4].packet(row, i % 4 * 2) = widen_words(codes.words, typename Kernel::Stored{});
      to[first / 4].packet(row, i % 4 * 2 + 1) =
          widen_words(codes.words + 2, typename Kernel::Stored{});
    }
  }

  // Waits for a step's keys and values. All threads of a way call it.
  DEVICE static const Stage& await(Shared& shared, int step, int way) {
    shared.ring.wait(step);
    if constexpr (kWidens<Kernel>) {
      named_barrier_wait(1 + way, kWayThreads);  // for those that still read the last step's
      widen_tiles(shared.widened.keys, shared.ring.stage(step).keys);
      widen_tiles(shared.widened.values, shared.ring.stage(step).values);
      fence_async();
      named_barrier_wait(1 + way, kWayThreads);
      return shared.widened;
    } else {
      return shared.ring.stage(step);
    }
  }

  DEVICE static void start_scores(Scores& scores, const Shared& shared, const Stage& stage,
                                  int first_row) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Kernel::depth(); k += 16) {
      wgmma(scores, shared.queries[k / 64].descriptor(first_row, k % 64),
            stage.keys[k / 64].descriptor(0, k % 64), k > 0, T{});
    }
    wgmma_commit();
  }

  DEVICE static void add_values(Band& band, const Scores& scores, const Stage& stage) {
    if (band.is_outgrown_by(scores)) {
      const Vector<float, 2> shrink = band.raise_tops(scores);
#pragma unroll
      for (int i = 0; i < Band::kSums; ++i) band.sum(i) *= shrink[i / 2 % 2];
    }
    u32 weights[kKeys / 16][4];
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const Vector<float, 2> pair = band.weigh(scores, i);
      weights[i / 4][i % 4] = pack(pair[0], pair[1], T{});
    }
#pragma unroll
    for (int part = 0; part < kValueParts; ++part) pin(band.sums[part]);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int part = 0; part < kValueParts; ++part) {
        wgmma_from_registers(band.sums[part], weights[key / 16],
                             stage.values[part].descriptor(key, 0), T{});
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (int part = 0; part < kValueParts; ++part) pin(band.sums[part]);
  }

  // Starts the loads of a tile of keys and their values, which report to `full`.
  template <class Loaded>
  DEVICE static void load_keys(const Kernel& kernel, const QueryTile<Kernel>& tile, int first_key,
                               Loaded& stage, Barrier& full, const TensorMap& key_map,
                               const TensorMap& value_map) {
    // Each 128 bytes of a row are a load of their own, into the tiles from `row` on.
    const auto load = [&](auto& parts, int row, const TensorMap& map, auto... at) {
      for (int part = 0; part < sizeof(parts) / sizeof(parts[0]); ++part)
        load_tile(parts[part].rows[row], map, full, 64 * part, at...);
    };
    if constexpr (kIsPaged<Kernel>) {
      // The pool is one tall matrix. Where the keys end, their last page fills the rest of the
      // tile.
      const auto key_start = kernel.key_start(tile.matrix);
      const auto value_start = kernel.value_start(tile.matrix);
#pragma unroll
      for (int row = 0; row < kKeys; row += Kernel::kPageKeys) {
        const int key = min(first_key + row, (tile.keys.end - 1) & -Kernel::kPageKeys);
        const auto shift = page_shift(kernel, tile.matrix, key);
        load(stage.keys, row, key_map, key_start / kernel.key_stride() + key + shift.key, 0);
        load(stage.values, row, value_map, value_start / kernel.value_stride() + key + shift.value,
             0);
      }
    } else {
      const int row = first_key + page_shift(kernel, tile.matrix, first_key).key;
      const MatrixPlace keys(kernel.key_inner(tile.matrix), kernel.key_outer(tile.matrix));
      const MatrixPlace values(kernel.value_inner(tile.matrix), kernel.value_outer(tile.matrix));
      load(stage.keys, 0, key_map, keys.inner, row, keys.outer);
      load(stage.values, 0, value_map, values.inner, row, values.outer);
    }
  }

  // The first way gets the others' sums, through the stages that they have done with.
  DEVICE static void join_ways(Band& band, Shared* ways, int way) {
    static_assert(kWayThreads * sizeof(Band) <= sizeof(Shared) - sizeof(ways->queries) - 1024);
    const auto band_of = [&](int other) -> Band& {
      return reinterpret_cast<Band*>(ways[other].queries + kKeyParts)[threadIdx.x % kWayThreads];
    };
    __syncthreads();
    if (way > 0) band_of(way) = band;
    __syncthreads();
    for (int other = 1; way == 0 && other < Kernel::kWays; ++other) band.absorb(band_of(other));
  }
};

template <AttentionKernel Kernel, class T, class Stored, class Bias = NoBias>
DEVICE void attention_wgmma(const Kernel& kernel, const T* queries, const Stored* keys,
                            const Stored* values, const TensorMap& query_map,
                            const TensorMap& key_map, const TensorMap& value_map,
                            const Bias* bias = nullptr) {
  using Group = WgmmaAttention<Kernel>;
  using Shared = typename Group::Shared;
  constexpr int kWays = Kernel::kWays;
  constexpr int kWarps = Group::kWayThreads / 32;
  static_assert(kWays * sizeof(Shared) <= Kernel::kSharedBytes);
  start_next_kernel();
  const int warp = own_warp();
  const int way = kWays == 1 ? 0 : warp / kWarps;
  Shared& shared = (&shared_memory<Shared>())[way];
  const bool loads = warp % kWarps == kWarps - 4;
  if (loads && elect_one()) {
    prefetch_map(query_map);
    prefetch_map(key_map);
    prefetch_map(value_map);
    shared.ring.init(1, kWarps);
  }
  if (!Kernel::kPlacesAreSettled) wait_for_earlier_kernels();

  const QueryTile<Kernel> tile(kernel);
  const int steps = ceil_div(tile.steps - way, kWays);
  const auto load_step = [&](int step, bool with_queries) {
    if (!loads || step >= steps || !elect_one()) return;
    auto& stage = shared.ring.stage(step);
    Barrier& full =
        shared.ring.acquire(step, sizeof(stage) + with_queries * sizeof(shared.queries));
    for (int part = 0; with_queries && part < Group::kKeyParts; ++part) {
      const MatrixPlace at(kernel.query_inner(tile.matrix), kernel.query_outer(tile.matrix));
      load_tile(&shared.queries[part], query_map, full, 64 * part, at.inner, tile.first_query,
                at.outer);
    }
    Group::load_keys(kernel, tile, tile.first_key(step * kWays + way), stage, full, key_map,
                     value_map);
  };
  if (Kernel::kPlacesAreSettled) wait_for_earlier_kernels();
  for (int step = 0; step < Kernel::kStages; ++step) load_step(step, step == 0);
  // Here, it also tells the compiler that each warp is whole again, which spares many registers.
  __syncthreads();

  const int first_row = warp % kWarps / 4 * 64;
  const auto mask = tile.mask_of_rows(kernel, first_row, 64);
  typename Group::Band band;
  band.start(tile, 16 * (warp % kWarps));
  auto& biases = reinterpret_cast<BiasTile<Kernel, Bias>*>(&shared_memory<Shared>() + kWays)[warp];
  band.load_bias(kernel, tile, biases, bias, way);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int first_key = tile.first_key(step * kWays + way);
    const auto refill = [&] {
      if (step > 0) load_step(step - 1 + Kernel::kStages, false);
      if constexpr (!kSameType<Bias, NoBias>) copy_wait<0>();
      __syncwarp();
    };
    const auto load_bias = [&] {
      band.load_bias(kernel, tile, biases, bias, (step + 1) * kWays + way);
    };
    const auto padding = tile.padding_at(kernel, first_key);
    const auto& stage = Group::await(shared, step, way);
    if (mask.keeps_some(first_key) && !padding.is_all()) {
      typename Group::Scores scores;
      Group::start_scores(scores, shared, stage, first_row);
      refill();
      wgmma_wait<0>();
      pin(scores);
      if (mask.keeps_all(first_key) && !padding.is_any()) {
        band.template apply_score<false>(kernel, tile, scores, first_key, padding, biases);
      } else {
        band.template apply_score<true>(kernel, tile, scores, first_key, padding, biases);
      }
      load_bias();
      Group::add_values(band, scores, stage);
    } else {
      refill();
      load_bias();
    }
    if (threadIdx.x % 32 == 0) shared.ring.release(step);
  }
  if constexpr (kWays > 1) Group::join_ways(band, &shared_memory<Shared>(), way);
  if (way == 0) band.finish_or_redo(kernel, queries, keys, values, tile);
}
