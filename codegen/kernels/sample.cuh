// Chooses each row's next token, one block a row, and advances the row. See ir/sampling.h.
//
// Top-k and top-p each come down to a threshold on the logits, found without sorting. Adding Gumbel
// noise to the logits that pass and taking the largest draws a token with its softmax probability.
#pragma once

#include "team.cuh"

struct Sampling {
  float temperature;
  float top_p;
  int top_k;
  int unused;
  u64 seed;
};

DEVICE u64 mix_bits(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

DEVICE float noise(u64 seed, int position, int token) {
  constexpr u64 kStep = 0x9e3779b97f4a7c15;
  const u64 bits = mix_bits(mix_bits(seed + kStep * (position + 1)) + kStep * (token + 1));
  return -logf(-logf((static_cast<float>(bits >> 41) + 0.5f) / 8388608.0f));
}

// An unsigned number in the same order as the float.
DEVICE u32 rank_of(float x) {
  const u32 bits = __float_as_uint(x + 0.0f);  // -0 ties with 0
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

template <int Threads, int Vocabulary>
struct Sampler {
  struct Shared {
    TeamSlots slots;
    u32 bins[Threads];
    u32 of_warps[Threads / 32];
    u32 chosen_bin;
    u32 above_chosen;
  };

  const float* logits;
  Shared& shared = shared_memory<Shared>();
  Team<Threads> team{&shared.slots};

  // Calls visit(token, logit) for this thread's tokens. Loads go in batches, to overlap.
  template <class Visit>
  DEVICE void for_tokens(Visit visit) const {
    constexpr int kBatch = 24;
    constexpr int kInBatches = Vocabulary - Vocabulary % (kBatch * Threads);
    constexpr int kRest = ceil_div(Vocabulary - kInBatches, Threads);
    const auto take = [&](int token, float logit) { visit(token, fmaxf(logit, -infinity())); };
    const auto of_rest = [&](int i) { return kInBatches + i * Threads + team.rank; };
    float rest[kRest + 1];
#pragma unroll
    for (int i = 0; i < kRest; ++i) rest[i] = logits[min(of_rest(i), Vocabulary - 1)];
#pragma unroll 1
    for (int first = team.rank; first < kInBatches; first += kBatch * Threads) {
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = (logits + first)[i * Threads];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) take(first + i * Threads, batch[i]);
    }
#pragma unroll
    for (int i = 0; i < kRest; ++i) {
      if (of_rest(i) < Vocabulary) take(of_rest(i), rest[i]);
    }
  }

  // The first token with the largest value(token, logit).
  template <class Value>
  DEVICE int best_token(Value value) {
    float best = -infinity();
    int best_at = 0;
    for_tokens([&](int token, float logit) {
      const float candidate = value(token, logit);
      if (candidate > best) best_at = token;
      best = fmaxf(best, candidate);
    });
    const u64 ranked = u64{rank_of(best)} << 32 | static_cast<u32>(~best_at);
    return ~static_cast<int>(team.merge(ranked, [](u64 a, u64 b) { return a > b ? a : b; }));
  }

  // The sum of the bins before this thread's.
  DEVICE u32 bins_before() {
    const int lane = team.rank % 32;
    const u32 own = shared.bins[team.rank];
    u32 sum = own;
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_sync(~0u, sum, max(lane - distance, 0));
      if (lane >= distance) sum += earlier;
    }
    if (lane == 31) shared.of_warps[team.rank / 32] = sum;
    __syncthreads();
    for (int warp = 0; warp < team.rank / 32; ++warp) sum += shared.of_warps[warp];
    return sum - own;
  }

  // The highest rank in [low, high] at which the weights, summed from the top, reach `goal`; else
  // `low`. Each pass sorts the range into bins and keeps the bin where the sum crosses. Weights are
  // integers, so the order of the atomic additions cannot change the answer.
  template <class Weight>
  DEVICE u32 threshold(u32 low, u32 high, u32 goal, Weight weight) {
    while (low < high) {
      int shift = 0;
      while ((high - low) >> shift >= Threads) ++shift;
      __syncthreads();
      shared.bins[team.rank] = 0;
      if (team.rank == 0) shared.chosen_bin = Threads;
      __syncthreads();
      for_tokens([&](int, float logit) {
        const u32 rank = rank_of(logit);
        if (rank >= low && rank <= high)
          atomicAdd(&shared.bins[(high - rank) >> shift], weight(logit));
      });
      __syncthreads();
      const u32 before = bins_before();
      if (before < goal && before + shared.bins[team.rank] >= goal) {
        shared.chosen_bin = team.rank;
        shared.above_chosen = before;
      }
      __syncthreads();
      if (shared.chosen_bin == Threads) break;
      goal -= shared.above_chosen;
      high -= shared.chosen_bin << shift;
      low = high - min(high - low, (1u << shift) - 1);
    }
    return low;
  }

  DEVICE int sample(const Sampling& settings, int position) {
    const int likeliest = best_token([](int, float logit) { return logit; });
    if (settings.temperature == 0) return likeliest;
    const float top = logits[likeliest];
    if (!(fabsf(top) < infinity())) return likeliest;
    const auto scaled = [&](float logit) { return (logit - top) / settings.temperature; };

    Min<float> least;
    for_tokens([&](int, float logit) { least.add(logit); });
    u32 lowest_kept = rank_of(least.over(team));
    if (settings.top_k > 0) {
      lowest_kept = threshold(lowest_kept, rank_of(top), settings.top_k, [](float) { return 1u; });
    }
    if (settings.top_p < 1) {
      Sum<float> mass;
      for_tokens([&](int, float logit) {
        mass.add(rank_of(logit) >= lowest_kept ? expf(scaled(logit)) : 0.0f);
      });
      constexpr float kWhole = 2147483648.0f;  // a probability of 1
      const float unit = kWhole / mass.over(team);
      const u32 goal = max(static_cast<u32>(settings.top_p * kWhole), 1u);
      lowest_kept = threshold(lowest_kept, rank_of(top), goal, [&](float logit) {
        return static_cast<u32>(expf(scaled(logit)) * unit + 0.5f);
      });
    }
    return best_token([&](int token, float logit) {
      return rank_of(logit) >= lowest_kept ? scaled(logit) + noise(settings.seed, position, token)
                                           : -infinity();
    });
  }
};

// This is a program's last kernel, and the only one that writes its inputs.
template <class Kernel>
DEVICE void sample_next(const Kernel& kernel, const float* logits, const int* sampling,
                        int* lengths, int* next, int* history) {
  using RowSampler = Sampler<Kernel::kThreads, Kernel::vocabulary()>;
  static_assert(sizeof(typename RowSampler::Shared) <= Kernel::kSharedBytes);
  const i64 row = blockIdx.x;
  const Sampling settings = reinterpret_cast<const Sampling*>(sampling)[row];
  const int position = lengths[row] + kernel.appended();
  wait_for_earlier_kernels();
  const int token = RowSampler{logits + row * kernel.vocabulary()}.sample(settings, position);
  if (threadIdx.x != 0) return;
  lengths[row] = position;
  next[row] = token;
  history[row * (kernel.capacity() + 1) + position] = token;
}
