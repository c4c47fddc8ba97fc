// Computes attention with mma.sync (sm_80 and later), in 16 bits or in f32 split into parts.
//
// Each warp owns kBands bands of 16 queries, which share every key and value that it reads from
// shared memory. While the block works on one tile of keys, the next is on its way.
//
// The exponential magnifies an error in a score, so two parts of f32 queries and keys are f16,
// which has more bits. They are lifted out of its subnormals first, and a row that overflows is
// redone. All other parts are bf16, which has f32's range.
#pragma once

#include "attention/query_band.cuh"
#include "base/padded_tile.cuh"

template <class Kernel>
struct MmaAttention {
  using T = typename Kernel::Operand;
  using Band = QueryBand<Kernel>;
  static constexpr int kKeys = Kernel::kTileKeys;
  static constexpr int kBands = Kernel::kTileQueries / (Kernel::kThreads / 32) / 16;
  using Scores = typename Band::Scores[kBands];

  static constexpr int kLift = 16;
  template <int Rows>
  using KeyTile =
      PaddedTile<T, Rows, Kernel::depth(), typename Kernel::KeyPart, Kernel::kParts, kLift>;
  using ValueTile =
      PaddedTile<T, kKeys, Kernel::columns(), typename Kernel::ValuePart, Kernel::kParts>;

  template <class Tile, int Columns>
  using Filled = typename Either<kWidens<Kernel>,
                                 WidenedTile<typename Kernel::Stored, kKeys, Columns>, Tile>::Type;

  struct Stage {
    Filled<KeyTile<kKeys>, Kernel::depth()> keys;
    Filled<ValueTile, Kernel::columns()> values;
  };
  struct Shared {
    KeyTile<Kernel::kTileQueries> queries;
    Stage stages[2];
  };

  DEVICE static void add_products(Scores& scores, const Shared& shared, const Stage& stage,
                                  int first_row) {
#pragma unroll
    for (int k = 0; k < Kernel::depth(); k += 16) {
      Fragment<typename Kernel::KeyPart, Kernel::kParts> queries[kBands];
#pragma unroll
      for (int i = 0; i < kBands; ++i) queries[i] = shared.queries.left(first_row + 16 * i, k);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        const auto keys = stage.keys.right_transposed(key, k);
#pragma unroll
        for (int i = 0; i < kBands; ++i) add_product(&scores[i][key / 2], queries[i], keys);
      }
    }
  }

  // Undoes the lift, and says whether an operand overflowed: its parts then give NaN.
  DEVICE static bool lower(Scores& scores) {
    float all = 0;
#pragma unroll
    for (int i = 0; i < kBands * kKeys / 2; ++i)
      all += scores[i % kBands][i / kBands] *= 1.0f / (kLift * kLift);
    return all != all;
  }

  DEVICE static void add_values(Band (&bands)[kBands], const Scores& scores, const Stage& stage) {
    Vector<float, 2> shrink[kBands];
    typename ValueTile::Values weights[kBands][kKeys / 16];
#pragma unroll
    for (int i = 0; i < kBands; ++i) {
      shrink[i] = bands[i].raise_tops(scores[i]);
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) {
        const Vector<float, 2> pair = bands[i].weigh(scores[i], j);
        weights[i][j / 4].set_pair(j % 4, pair[0], pair[1]);
      }
    }
    // Tensor cores truncate as they sum, which would add up over a long context. So each tile is
    // summed from zero, and added to the rest with rounding.
#pragma unroll
    for (int column = 0; column < Kernel::columns(); column += 16) {
      float of_tile[kBands][8] = {};
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        const auto values = stage.values.right(key, column);
#pragma unroll
        for (int i = 0; i < kBands; ++i) add_product(of_tile[i], weights[i][key / 16], values);
      }
#pragma unroll
      for (int i = 0; i < kBands; ++i) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          float& sum = bands[i].sum(column / 2 + j);
          sum = fmaf(sum, shrink[i][j / 2 % 2], of_tile[i][j]);
        }
      }
    }
  }
};

template <AttentionKernel Kernel, class T, class Stored, class Bias = NoBias>
DEVICE void attention_mma(const Kernel& kernel, const T* queries, const Stored* keys,
                          const Stored* values, const Bias* bias = nullptr) {
  using Index = typename Kernel::Index;
  using Warp = MmaAttention<Kernel>;
  constexpr int kBands = Warp::kBands;
  static_assert(sizeof(typename Warp::Shared) <= Kernel::kSharedBytes && 64 % Warp::kKeys == 0);
  auto& shared = shared_memory<typename Warp::Shared>();
  start_next_kernel();
  wait_for_earlier_kernels();

  const QueryTile<Kernel> tile(kernel);
  const auto fill = [](auto& to, const auto* matrix, Index stride, Index first, Index end,
                       int columns) {
    to.template start_fill<Kernel::kThreads>(
        [&](int row) { return matrix + first * stride + row * stride; },
        [&](int row) { return row < end - first; }, columns);
  };
  const Stored* const key_rows = keys + kernel.key_start(tile.matrix);
  const Stored* const value_rows = values + kernel.value_start(tile.matrix);
  const auto load_step = [&](int step) {
    if (step >= tile.steps) return;
    auto& stage = shared.stages[step % 2];
    const int first = tile.first_key(step);
    const auto shift = page_shift(kernel, tile.matrix, first);  // a tile lies in one page
    fill(stage.keys, key_rows + shift.key * kernel.key_stride(), kernel.key_stride(), first,
         tile.keys.end, kernel.depth());
    fill(stage.values, value_rows + shift.value * kernel.value_stride(), kernel.value_stride(),
         first, tile.keys.end, kernel.columns());
    copy_commit();
  };
  if (tile.steps > 0) {
    fill(shared.queries, queries + kernel.query_start(tile.matrix), kernel.query_stride(),
         tile.first_query, tile.end(kernel), kernel.depth());
  }
  load_step(0);

  const int first_row = own_warp() * 16 * kBands;
  const auto mask = tile.mask_of_rows(kernel, first_row, 16 * kBands);
  typename Warp::Band bands[kBands];
#pragma unroll
  for (int i = 0; i < kBands; ++i) bands[i].start(tile, first_row + 16 * i);
  auto* const biases = reinterpret_cast<BiasTile<Kernel, Bias>*>(&shared + 1) + first_row / 16;
  const auto load_bias = [&](int step) {
#pragma unroll
    for (int i = 0; i < kBands; ++i) bands[i].load_bias(kernel, tile, biases[i], bias, step);
  };
  load_bias(0);
  bool overflowed = false;
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    // Past this barrier the step's tiles are there, and no warp still reads the other stage.
    copy_wait<0>();
    if constexpr (kWidens<Kernel>) {
      shared.stages[step % 2].keys.template finish_fill<Kernel::kThreads>();
      shared.stages[step % 2].values.template finish_fill<Kernel::kThreads>();
    }
    __syncthreads();
    load_step(step + 1);
    const int first_key = tile.first_key(step);
    const auto padding = tile.padding_at(kernel, first_key);
    if (!mask.keeps_some(first_key) || padding.is_all()) {
      load_bias(step + 1);
      continue;
    }
    typename Warp::Scores scores = {};
    Warp::add_products(scores, shared, shared.stages[step % 2], first_row);
    if constexpr (!kIsHalf<T>) overflowed |= Warp::lower(scores);
#pragma unroll
    for (int i = 0; i < kBands; ++i) {
      if (mask.keeps_all(first_key) && !padding.is_any()) {
        bands[i].template apply_score<false>(kernel, tile, scores[i], first_key, padding,
                                             biases[i]);
      } else {
        bands[i].template apply_score<true>(kernel, tile, scores[i], first_key, padding, biases[i]);
      }
    }
    load_bias(step + 1);
    Warp::add_values(bands, scores, shared.stages[step % 2]);
  }
#pragma unroll
  for (int i = 0; i < kBands; ++i)
    bands[i].finish_or_redo(kernel, queries, keys, values, tile, overflowed);
}
