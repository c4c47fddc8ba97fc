// Computes attention without tensor cores, for any float type. Start here to learn how it is fused.
//
// A block takes kTileQueries queries of one head, and walks their keys a tile at a time through
// shared memory. Its threads are 16 teams of 16, and each team owns a few of the queries. For the
// scores a thread takes every 16th key; for the weighted sum of the values, runs of 4 columns. So,
// as in matmul_plain, each value that a thread reads from shared memory feeds several products.
#pragma once

#include "attention/softmax.cuh"

// Copies rows of a matrix to shared memory as floats, with zeros past its edges.
template <int Columns, int Width, int Rows, int Pitch, class RowAt, class Index>
DEVICE void copy_rows(float (&to)[Rows][Pitch], RowAt row_at, Index first, Index rows) {
  constexpr int kPadded = ceil_div(Columns, 4) * 4;
#pragma unroll 4
  for (int element = threadIdx.x * Width; element < Rows * kPadded; element += 256 * Width) {
    const int row = element / kPadded;
    const int column = element % kPadded;
    decltype(load<Width>(row_at(first))) values{};
    if (first + row < rows && column < Columns) values = load<Width>(row_at(first + row) + column);
    Vector<float, Width> wide;
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) wide[lane] = widen(values[lane]);
    store(&to[row][column], wide);
  }
}

// The floats in a row of a tile. The padding puts neighbouring rows in different banks.
template <class Kernel>
constexpr int kPlainPitch =
    ceil_div(Kernel::depth() > Kernel::columns() ? Kernel::depth() : Kernel::columns(), 64) * 64 +
    4;

// Adds the products of a thread's rows with every 16th of the others.
template <int Depth, int Mine, int Others, int Pitch>
DEVICE void add_row_products(float (&products)[Mine][Others], const float (*mine)[Pitch],
                             const float (*others)[Pitch]) {
#pragma unroll 4
  for (int k = 0; k < Depth; k += 4) {
#pragma unroll
    for (int i = 0; i < Mine; ++i) {
      const auto row = load<4>(&mine[i][k]);
#pragma unroll
      for (int j = 0; j < Others; ++j) {
        const auto other = load<4>(&others[16 * j + threadIdx.x % 16][k]);
#pragma unroll
        for (int lane = 0; lane < 4; ++lane) products[i][j] += row[lane] * other[lane];
      }
    }
  }
}

template <class Kernel>
struct PlainAttention {
  using Index = typename Kernel::Index;
  static constexpr int kQueries = Kernel::kTileQueries;
  static constexpr int kKeys = Kernel::kTileKeys;
  static constexpr int kMyQueries = kQueries / 16;
  static constexpr int kMyKeys = kKeys / 16;
  static constexpr int kMyRuns = ceil_div(Kernel::columns(), 64);
  static constexpr float kExcluded = -1;  // no weight is negative
  using Scores = float[kMyQueries][kMyKeys];

  static constexpr int kPitch = kPlainPitch<Kernel>;
  struct Shared {
    float queries[kQueries][kPitch];
    float tile[kKeys][kPitch];  // keys, then their values
    float weights[kQueries][kKeys + 4];
  };

  const Kernel& kernel;
  const QueryRun<Kernel, kQueries> run;
  Shared& shared;
  const int first_mine = threadIdx.x / 16 * kMyQueries;
  const int rank = threadIdx.x % 16;
  OnlineSoftmax<Kernel> softmax[kMyQueries];
  Vector<float, 4> sums[kMyQueries][kMyRuns] = {};

  // One step of the online softmax: leaves the tile's weights in shared memory.
  DEVICE void weigh(Scores& scores, Index first_key) {
#pragma unroll
    for (int i = 0; i < kMyQueries; ++i) {
      const Index query = run.first_query + first_mine + i;
      const KeyRange kept = query < run.end(kernel)
                                ? keys_of(kernel, run.position + query, run.key_count(kernel))
                                : KeyRange{0, 0};
      float top = -infinity();
#pragma unroll
      for (int j = 0; j < kMyKeys; ++j) {
        const Index key = first_key + 16 * j + rank;
        scores[i][j] =
            kept.holds(key) ? kernel.score(run.matrix, query, key, scores[i][j]) : -infinity();
        top = fmaxf(top, scores[i][j]);
      }
      const float shrink = softmax[i].raise_top(merge_lanes<16>(top, Larger()));
#pragma unroll
      for (int j = 0; j < 4 * kMyRuns; ++j) sums[i][j / 4][j % 4] *= shrink;
#pragma unroll
      for (int j = 0; j < kMyKeys; ++j) {
        const float weight = softmax[i].weight_of(scores[i][j]);
        softmax[i].total += weight;
        shared.weights[first_mine + i][16 * j + rank] =
            kept.holds(first_key + 16 * j + rank) ? weight : kExcluded;
      }
    }
  }

  DEVICE void add_values() {
#pragma unroll 2
    for (int first = 0; first < kKeys; first += 4) {
#pragma unroll
      for (int i = 0; i < kMyQueries; ++i) {
        const auto weights = load<4>(&shared.weights[first_mine + i][first]);
#pragma unroll
        for (int key = 0; key < 4; ++key) {
#pragma unroll
          for (int j = 0; j < kMyRuns; ++j) {
            const auto value = load<4>(&shared.tile[first + key][64 * j + 4 * rank]);
#pragma unroll
            for (int lane = 0; lane < 4; ++lane) {
              // An excluded value may be NaN, which a weight of 0 would not cancel.
              if (weights[key] != kExcluded) sums[i][j][lane] += weights[key] * value[lane];
            }
          }
        }
      }
    }
  }

  DEVICE void finish() {
    constexpr int kWidth = Kernel::kWidth;
#pragma unroll
    for (int i = 0; i < kMyQueries; ++i) {
      const Index query = run.first_query + first_mine + i;
      softmax[i].total = merge_lanes<16>(softmax[i].total, Add());
      softmax[i].keep_log_sum(kernel, run.matrix, query, rank == 0 && query < run.end(kernel));
      const float normaliser = softmax[i].normaliser(kernel);
#pragma unroll
      for (int j = 0; j < 4 * kMyRuns; j += kWidth) {
        const Index column = j / 4 * 64 + 4 * rank + j % 4;
        Vector<float, kWidth> results;
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane)
          results[lane] = sums[i][j / 4][j % 4 + lane] * normaliser;
        if (query < run.end(kernel) && column < kernel.columns())
          fetch_and_finish(kernel, run.matrix, query, column, results);
      }
    }
  }
};

template <AttentionKernel Kernel, class T, class Stored>
DEVICE void attention_plain(const Kernel& kernel, const T* queries, const Stored* keys,
                            const Stored* values, Task task = own_task()) {
  using Index = typename Kernel::Index;
  using Block = PlainAttention<Kernel>;
  constexpr int kLoadWidth = Kernel::kLoadWidth;
  static_assert(sizeof(typename Block::Shared) <= Kernel::kSharedBytes && Kernel::kThreads == 256);

  // Under a causal mask the last queries see most keys, so they go first.
  using Run = QueryRun<Kernel, Block::kQueries>;
  Run run;
  const u32 heads = Run::heads(kernel);
  run.find(kernel, task.index % heads, Run::tiles(kernel) - 1 - task.index / heads);
  if (run.is_past_end(0)) return;
  auto& shared = task.shared<typename Block::Shared>();
  Block block{kernel, run, shared};
  queries += kernel.query_start(run.matrix);
  keys += kernel.key_start(run.matrix);
  values += kernel.value_start(run.matrix);
  const auto query_at = [&](Index query) { return queries + query * kernel.query_stride(); };
  const auto key_at = [&](Index key) {
    return keys + (key + page_shift(kernel, run.matrix, key).key) * kernel.key_stride();
  };
  const auto value_at = [&](Index key) {
    return values + (key + page_shift(kernel, run.matrix, key).value) * kernel.value_stride();
  };
  copy_rows<Kernel::depth(), kLoadWidth>(shared.queries, query_at, run.first_query,
                                         run.end(kernel));

  const Index count = run.key_count(kernel);
  const Index end = keys_of(kernel, run.position_of(Block::kQueries - 1), count).end;
  for (Index first = keys_of(kernel, run.position_of(0), count).begin; first < end;
       first += Block::kKeys) {
    copy_rows<Kernel::depth(), kLoadWidth>(shared.tile, key_at, first, end);
    sync_threads<256>();
    typename Block::Scores scores = {};
    add_row_products<Kernel::depth()>(scores, shared.queries + block.first_mine, shared.tile);
    block.weigh(scores, first);
    sync_threads<256>();
    copy_rows<Kernel::columns(), kLoadWidth>(shared.tile, value_at, first, end);
    sync_threads<256>();
    block.add_values();
    sync_threads<256>();
  }
  block.finish();
}
