// Attention on Hopper's tensor cores.
//
// Each warpgroup owns 64 queries of one head and walks their keys kTileKeys at a time: a product
// for the scores, the online softmax in registers, and a product with the values. Nothing orders
// the warpgroups of a multiprocessor, so one's softmax runs while another's products do.
#pragma once

#include "softmax.cuh"
#include "tile.cuh"

// A warp computes one query, a key at a time. On tensor cores an excluded key has a weight of 0,
// which does not cancel a value of NaN or inf. So rows that come out as NaN are redone here.
template <class Kernel, class T, class Index>
DEVICE void attend_slowly(const Kernel& kernel, const T* queries, const T* keys, const T* values,
                          Index matrix, Index query) {
  constexpr int kWidth = Kernel::kWidth;
  const int lane = threadIdx.x % 32;
  const KeyRange kept = keys_of(kernel, kernel.first_position(matrix) + query);
  queries += kernel.query_start(matrix) + query * kernel.query_stride();
  keys += kernel.key_start(matrix);
  values += kernel.value_start(matrix);
#pragma unroll 1
  for (int first = 0; first < kernel.columns(); first += 32 * kWidth) {
    const Index column = first + lane * kWidth;
    OnlineSoftmax<Kernel> softmax;
    Vector<float, kWidth> sums{};
#pragma unroll 1
    for (Index key = kept.begin; key < kept.end; ++key) {
      float product = 0;
      for (int k = lane; k < kernel.depth(); k += 32)
        product += widen(queries[k]) * widen(keys[key * kernel.key_stride() + k]);
      const float score = kernel.score(matrix, query, key, merge_lanes<32>(product, Add()));
      const float shrink = softmax.raise_top(score);
      const float weight = softmax.weight_of(score);
      softmax.total += weight;
      for (int j = 0; j < kWidth && column < kernel.columns(); ++j) {
        sums[j] =
            sums[j] * shrink + weight * widen(values[key * kernel.value_stride() + column + j]);
      }
    }
    for (int j = 0; j < kWidth; ++j) sums[j] *= softmax.normaliser(kernel);
    if (column < kernel.columns()) fetch_and_finish(kernel, matrix, query, column, sums);
  }
}

// What one warpgroup holds. A thread has two queries, 8 apart, and shares each with its quad.
template <class Kernel>
struct WgmmaAttention {
  using Index = typename Kernel::Index;
  using T = typename Kernel::Operand;
  static constexpr int kQueries = Kernel::kTileQueries;
  static constexpr int kKeys = Kernel::kTileKeys;
  static constexpr int kKeyParts = ceil_div(Kernel::depth(), 64);
  static constexpr int kValueParts = ceil_div(Kernel::columns(), 64);

  struct Stage {
    Tile<kKeys> keys[kKeyParts];
    Tile<kKeys> values[kValueParts];
  };
  struct Shared {
    Tile<kQueries> queries[kKeyParts];
    Pipeline<Stage, Kernel::kStages> ring;
  };
  using Scores = float[kKeys / 2];

  const Kernel& kernel;
  const Index matrix;
  const Index first_position;
  const Index query;  // the thread's first
  OnlineSoftmax<Kernel> softmax[2];
  float sums[kValueParts][32] = {};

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

  // Only tiles on the edge of the mask pay for it.
  template <bool OnEdge>
  DEVICE void apply_score(Scores& scores, int first_key) const {
    const int key = first_key + threadIdx.x % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Index row = min(query + 8 * half, kernel.queries() - 1);
      const KeyRange kept = keys_of(kernel, first_position + row);
      const KeyRange offsets{Kernel::kHasWindow ? kept.begin - key : 0, kept.end - key};
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int offset = i / 2 * 8 + i % 2;
        float& score = scores[i / 2 * 4 + 2 * half + i % 2];
        score = !OnEdge || offsets.holds(offset) ? kernel.score(matrix, row, key + offset, score)
                                                 : -infinity();
      }
    }
  }

  DEVICE float weight_of(int half, float score) const {
    constexpr float kExponent = OnlineSoftmax<Kernel>::kExponent;
    // One instruction fewer, but a score that a mask has filled could overflow in it.
    if constexpr (Kernel::kScoreIsProduct)
      return exp2_fast(fmaf(score, kExponent, -softmax[half].origin() * kExponent));
    return softmax[half].weight_of(score);
  }

  DEVICE void add_values(const Scores& scores, const Stage& stage) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = -infinity();
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) top = fmaxf(top, scores[i / 2 * 4 + 2 * half + i % 2]);
      const float shrink = softmax[half].raise_top(merge_lanes<4>(top, Larger()));
#pragma unroll
      for (int i = 0; i < 16 * kValueParts; ++i)
        sums[i / 16][i % 16 / 2 * 4 + 2 * half + i % 2] *= shrink;
    }
    // Scores lie in the registers just as the next product wants its left operand.
    u32 weights[kKeys / 16][4];
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const float first = weight_of(i % 2, scores[2 * i]);
      const float second = weight_of(i % 2, scores[2 * i + 1]);
      softmax[i % 2].total += first + second;
      weights[i / 4][i % 4] = pack(first, second, T{});
    }
#pragma unroll
    for (int part = 0; part < kValueParts; ++part) pin(sums[part]);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int part = 0; part < kValueParts; ++part) {
        wgmma_from_registers(sums[part], weights[key / 16], stage.values[part].descriptor(key, 0),
                             T{});
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (int part = 0; part < kValueParts; ++part) pin(sums[part]);
  }

  DEVICE bool warp_has_nan() const {
    float all = 0;
#pragma unroll
    for (int i = 0; i < 32 * kValueParts; ++i) all += sums[i / 32][i % 32];
    return __any_sync(~0u, all != all);
  }

  // A thread holds pairs of columns, 8 apart. Neighbours swap every other pair, so that each has
  // runs of four and a quad's stores fill whole sectors.
  DEVICE void finish() {
    const int odd = threadIdx.x % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax[half].total = merge_lanes<4>(softmax[half].total, Add());
      const float normaliser = softmax[half].normaliser(kernel);
#pragma unroll
      for (int first = 0; first < Kernel::columns(); first += 16) {
        const float* pairs = &sums[first / 64][first % 64 / 2 + 2 * half];
        Vector<float, 4> run;
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float near = pairs[j] * normaliser;
          const float far = pairs[4 + j] * normaliser;
          const float theirs = __shfl_xor_sync(~0u, odd ? near : far, 1);
          run[j] = odd ? theirs : near;
          run[2 + j] = odd ? far : theirs;
        }
        const Index column = first + 8 * odd + threadIdx.x % 4 / 2 * 4;
        if (query + 8 * half < kernel.queries() && column < kernel.columns()) {
          fetch_and_finish(kernel, matrix, query + 8 * half, column, run);
        }
      }
    }
  }
};

template <class Kernel, class T>
DEVICE void attention_wgmma(const Kernel& kernel, const T* queries, const T* keys, const T* values,
                            const TensorMap& query_map, const TensorMap& key_map,
                            const TensorMap& value_map) {
  using Index = typename Kernel::Index;
  using Group = WgmmaAttention<Kernel>;
  constexpr int kKeys = Group::kKeys;
  static_assert(sizeof(typename Group::Shared) <= Kernel::kSharedBytes && Kernel::kWidth == 4);
  auto& shared = shared_memory<typename Group::Shared>();
  start_next_kernel();
  const bool loads = threadIdx.x == Kernel::kThreads - 128;
  if (loads) shared.ring.init(Kernel::kThreads / 32);
  wait_for_earlier_kernels();

  // Heads go in sets whose keys fit in L2. In a set the last queries, which see most keys, go
  // first.
  const u32 tiles = ceil_div(kernel.queries(), Group::kQueries);
  const u32 set = blockIdx.x / (Kernel::kHeadsTogether * tiles) * Kernel::kHeadsTogether;
  const u32 heads = min(static_cast<int>(kernel.matrices() - set), Kernel::kHeadsTogether);
  const u32 within = blockIdx.x - set * tiles;
  const Index matrix = set + within % heads;
  const Index first_query = static_cast<Index>(tiles - 1 - within / heads) * Group::kQueries;
  const Index position = kernel.first_position(matrix);
  const int begin = keys_of(kernel, position + first_query).begin / kKeys * kKeys;
  const int steps =
      ceil_div(keys_of(kernel, position + first_query + Group::kQueries - 1).end - begin, kKeys);

  const Index key_start = kernel.key_start(matrix);
  const Index value_start = kernel.value_start(matrix);
  const auto load_step = [&](int step) {
    Barrier& full = shared.ring.acquire(step, step == 0 ? sizeof(shared.queries) : 0);
    auto& stage = shared.ring.stage(step);
    const Index first_key = begin + step * kKeys;
    for (int part = 0; part < Group::kKeyParts; ++part) {
      if (step == 0)
        load_matrix_tile(shared.queries[part], query_map, full, kernel.query_start(matrix),
                         first_query, 64 * part);
      load_matrix_tile(stage.keys[part], key_map, full, key_start, first_key, 64 * part);
    }
    for (int part = 0; part < Group::kValueParts; ++part) {
      load_matrix_tile(stage.values[part], value_map, full, value_start, first_key, 64 * part);
    }
  };
  for (int step = 0; loads && step < min(steps, Kernel::kStages); ++step) load_step(step);
  __syncthreads();

  // The shuffle tells the compiler that the whole warp takes one branch.
  const int warp = __shfl_sync(~0u, static_cast<int>(threadIdx.x / 32), 0);
  const int first_row = warp / 4 * 64;
  const Index warp_query = first_query + 16 * warp;
  const KeyRange of_first = keys_of(kernel, position + first_query + first_row);
  const KeyRange of_last = keys_of(kernel, position + first_query + first_row + 63);
  Group group{kernel, matrix, position, warp_query + static_cast<int>(threadIdx.x % 32 / 4)};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int first_key = begin + step * kKeys;
    const auto refill = [&] {
      if (loads && step > 0 && step - 1 + Kernel::kStages < steps)
        load_step(step - 1 + Kernel::kStages);
      __syncwarp();
    };
    shared.ring.wait(step);
    if (first_key < of_last.end && first_key + kKeys > of_first.begin) {
      typename Group::Scores scores;
      Group::start_scores(scores, shared, shared.ring.stage(step), first_row);
      refill();
      wgmma_wait<0>();
      pin(scores);
      if (first_key >= of_last.begin && first_key + kKeys <= of_first.end) {
        group.template apply_score<false>(scores, first_key);
      } else {
        group.template apply_score<true>(scores, first_key);
      }
      group.add_values(scores, shared.ring.stage(step));
    } else {
      refill();
    }
    if (threadIdx.x % 32 == 0) shared.ring.release(step);
  }

  if (!group.warp_has_nan()) return group.finish();
#pragma unroll 1
  for (Index query = warp_query; query < min(warp_query + 16, kernel.queries()); ++query) {
    attend_slowly(kernel, queries, keys, values, matrix, query);
  }
}
