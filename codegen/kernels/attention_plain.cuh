// Attention on ordinary threads, for any float type. Start here to learn how it is fused.
//
// A block takes kTileQueries queries of one head, and walks their keys 32 at a time through shared
// memory. Each warp owns a few of the queries. For the scores a lane is a key; for the weighted sum
// of the values a lane is a column.
#pragma once

#include "softmax.cuh"

// Copies rows of a matrix to shared memory as floats, with zeros past its edges.
template <int Columns, int Width, int Rows, int Pitch, class T, class Index>
DEVICE void copy_rows(float (&to)[Rows][Pitch], const T* matrix, Index stride, Index first,
                      Index rows) {
  constexpr int kPadded = ceil_div(Columns, 4) * 4;
  for (int element = threadIdx.x * Width; element < Rows * kPadded; element += blockDim.x * Width) {
    const int row = element / kPadded;
    const int column = element % kPadded;
    Vector<T, Width> values{};
    if (first + row < rows && column < Columns)
      values = load<Width>(matrix + (first + row) * stride + column);
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) to[row][column + lane] = widen(values[lane]);
  }
}

template <class Kernel, class T>
DEVICE void attention_plain(const Kernel& kernel, const T* queries, const T* keys,
                            const T* values) {
  using Index = typename Kernel::Index;
  constexpr int kQueries = Kernel::kTileQueries;
  constexpr int kMine = kQueries / (Kernel::kThreads / 32);
  constexpr int kDepth = Kernel::depth();
  constexpr int kColumns = Kernel::columns();
  constexpr int kPerLane = ceil_div(kColumns, 32);
  constexpr int kPitch = ceil_div(kDepth > kColumns ? kDepth : kColumns, 32) * 32 + 4;
  constexpr float kExcluded = -1;  // no weight is negative
  struct Shared {
    float queries[kQueries][kPitch];
    float tile[32][kPitch];  // keys, then their values
    float weights[kQueries][32];
  };
  static_assert(sizeof(Shared) <= Kernel::kSharedBytes);
  Shared& shared = shared_memory<Shared>();
  start_next_kernel();
  wait_for_earlier_kernels();

  const Index tiles = ceil_div(kernel.queries(), kQueries);
  const Index matrix = blockIdx.x / tiles;
  const Index first_query = blockIdx.x % tiles * kQueries;
  const Index position = kernel.first_position(matrix) + first_query;
  const int lane = threadIdx.x % 32;
  const int first_mine = threadIdx.x / 32 * kMine;
  copy_rows<kDepth, Kernel::kLoadWidth>(shared.queries, queries + kernel.query_start(matrix),
                                        kernel.query_stride(), first_query, kernel.queries());
  keys += kernel.key_start(matrix);
  values += kernel.value_start(matrix);

  OnlineSoftmax<Kernel> softmax[kMine];
  float sums[kMine][kPerLane] = {};
  const Index end = keys_of(kernel, position + kQueries - 1).end;
  for (Index first_key = keys_of(kernel, position).begin; first_key < end; first_key += 32) {
    copy_rows<kDepth, Kernel::kLoadWidth>(shared.tile, keys, kernel.key_stride(), first_key, end);
    __syncthreads();
    float products[kMine] = {};
    for (int k = 0; k < kDepth; k += 4) {
      const auto key = load<4>(&shared.tile[lane][k]);
#pragma unroll
      for (int i = 0; i < kMine; ++i) {
        const auto query = load<4>(&shared.queries[first_mine + i][k]);
        products[i] +=
            query[0] * key[0] + query[1] * key[1] + query[2] * key[2] + query[3] * key[3];
      }
    }
#pragma unroll
    for (int i = 0; i < kMine; ++i) {
      const Index query = first_query + first_mine + i;
      const Index key = first_key + lane;
      const bool kept =
          query < kernel.queries() && keys_of(kernel, position + first_mine + i).holds(key);
      const float score = kept ? kernel.score(matrix, query, key, products[i]) : -infinity();
      const float shrink = softmax[i].raise_top(merge_lanes<32>(score, Larger()));
      const float weight = softmax[i].weight_of(score);
      softmax[i].total += weight;
      shared.weights[first_mine + i][lane] = kept ? weight : kExcluded;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) sums[i][j] *= shrink;
    }
    __syncthreads();

    copy_rows<kColumns, Kernel::kLoadWidth>(shared.tile, values, kernel.value_stride(), first_key,
                                            end);
    __syncthreads();
    for (int key = 0; key < 32; ++key) {
#pragma unroll
      for (int i = 0; i < kMine; ++i) {
        const float weight = shared.weights[first_mine + i][key];
        if (weight == kExcluded) continue;  // its value may be NaN, which 0 would not cancel
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) sums[i][j] += weight * shared.tile[key][32 * j + lane];
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kMine; ++i) {
    const Index query = first_query + first_mine + i;
    softmax[i].total = merge_lanes<32>(softmax[i].total, Add());
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const Index column = 32 * j + lane;
      const Vector<float, 1> result{sums[i][j] * softmax[i].normaliser(kernel)};
      if (query < kernel.queries() && column < kColumns)
        fetch_and_finish(kernel, matrix, query, column, result);
    }
  }
}
