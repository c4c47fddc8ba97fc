// Chooses each row's next token, one block a row, and advances the row.
//
// Top-k and top-p each come down to a threshold on the logits, found without sorting; a small k has
// a quicker way, in shortlist.cuh. Adding Gumbel noise to the logits that pass and taking the
// largest draws a token with its softmax probability. A repetition penalty makes a copy of the
// logits, so a token's log-probability is always the model's own.
#pragma once

#include "sample/shortlist.cuh"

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

template <int Threads, int Vocabulary>
struct Sampler {
  using Few = Shortlist<Threads, Vocabulary>;
  static constexpr int kLongBatch = 25;
  struct Shared {
    TeamSlots slots;
    typename Few::Shared few;
    u32 bins[Threads];
    u32 of_warps[Threads / 32];
    u32 chosen_bin;
    u32 above_chosen;
  };

  const float* logits;
  Shared& shared;
  Team<Threads> team{&shared.slots, static_cast<int>(own_thread() % Threads)};

  // Calls visit(first, logits) for this thread's part of the vocabulary: tokens `Threads` apart, in
  // batches whose loads overlap. Those past the end are -inf.
  template <int Batch, class Visit>
  DEVICE void for_batches(Visit visit) const {
#pragma unroll 1
    for (int first = team.rank; first < Vocabulary; first += Batch * Threads) {
      float batch[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const bool exists = i * Threads < Vocabulary - first;
        batch[i] = exists ? (logits + first)[i * Threads] : -infinity();
      }
      visit(first, batch);
    }
  }

  // Calls visit(token, logit) for this thread's part of the vocabulary. A visit may be
  // long, so the loops stay rolled, and each logit moves to the front of its batch in turn.
  template <class Visit>
  DEVICE void for_tokens(Visit visit) const {
    constexpr int kBatch = 10;
    for_batches<kBatch>([&](int token, float(&batch)[kBatch]) {
#pragma unroll 1
      for (const int end = min(token + kBatch * Threads, Vocabulary); token < end;
           token += Threads) {
        visit(token, fmaxf(batch[0], -infinity()));
#pragma unroll
        for (int i = 1; i < kBatch; ++i) batch[i - 1] = batch[i];
      }
    });
  }

  // The likeliest token of this thread's part, after prepare(first, logits) has seen each batch.
  template <class Prepare>
  DEVICE Ranked own_likeliest(Prepare prepare) const {
    float best = -infinity();
    int best_at = 0;
    for_batches<kLongBatch>([&](int first, float(&batch)[kLongBatch]) {
      prepare(first, batch);
#pragma unroll
      for (int i = 0; i < kLongBatch; ++i) {
        if (batch[i] > best) best_at = first + i * Threads;
        best = fmaxf(best, batch[i]);
      }
    });
    return ranked(best_at, best);
  }

  // Gives own_likeliest, and sets the log of the sum of exp(logit) over the whole vocabulary.
  DEVICE Ranked weigh(float& log_total) {
    float origin = origin_at(-infinity());
    float mass = 0;
    const Ranked own = own_likeliest([&](int, const float(&batch)[kLongBatch]) {
      const float earlier = origin;
#pragma unroll
      for (const float logit : batch) origin = fmaxf(origin, logit);
      mass *= mass_of(earlier, origin);
#pragma unroll
      for (const float logit : batch) mass += mass_of(logit, origin);
    });
    const float top = Max<float>{origin}.over(team);
    log_total = top + logf(team.merge(mass * mass_of(origin, top), Add()));
    return own;
  }

  // Goes on with a copy of the logits in which the tokens that the sequence has are less likely,
  // and gives own_likeliest of that. Other threads read the copy only after a barrier.
  DEVICE Ranked penalise(const bool* seen, float penalty, float* copy) {
    const Ranked own = own_likeliest([&](int first, float(&batch)[kLongBatch]) {
      bool is_seen[kLongBatch];
#pragma unroll
      for (int i = 0; i < kLongBatch; ++i)
        is_seen[i] = i * Threads < Vocabulary - first && (seen + first)[i * Threads];
#pragma unroll
      for (int i = 0; i < kLongBatch; ++i) {
        if (is_seen[i]) batch[i] = batch[i] < 0 ? batch[i] * penalty : batch[i] / penalty;
        if (i * Threads < Vocabulary - first) (copy + first)[i * Threads] = batch[i];
      }
    });
    logits = copy;
    return own;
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
    sync_threads<Threads>();
    for (int warp = 0; warp < team.rank / 32; ++warp) sum += shared.of_warps[warp];
    return sum - own;
  }

  // The highest rank in [low, high] at which the weights, summed from the top, reach `goal`; else
  // `low`. Each pass sorts the range into bins and keeps the bin where the sum crosses. Weights are
  // integers, so the order of the atomic additions cannot change the answer.
  template <class Weight>
  DEVICE u32 threshold(u32 low, u32 high, u32 goal, Weight weight) {
    while (low < high) {
      const int shift = max(__clz(Threads - 1) - __clz(high - low), 0);
      sync_threads<Threads>();
      shared.bins[team.rank] = 0;
      if (team.rank == 0) shared.chosen_bin = Threads;
      sync_threads<Threads>();
      for_tokens([&](int, float logit) {
        const u32 rank = rank_of(logit);
        if (rank >= low && rank <= high)
          atomicAdd(&shared.bins[(high - rank) >> shift], weight(logit));
      });
      sync_threads<Threads>();
      const u32 before = bins_before();
      if (before < goal && before + shared.bins[team.rank] >= goal) {
        shared.chosen_bin = team.rank;
        shared.above_chosen = before;
      }
      sync_threads<Threads>();
      if (shared.chosen_bin == Threads) break;
      goal -= shared.above_chosen;
      high -= shared.chosen_bin << shift;
      low = high - min(high - low, (1u << shift) - 1);
    }
    return low;
  }

  // The lowest rank that top-k and top-p keep.
  template <class Scaled>
  DEVICE u32 lowest_kept(const Sampling& settings, u32 top, Scaled scaled) {
    if (settings.top_k == 0 && settings.top_p >= 1) return 0;
    Min<float> least;
    for_tokens([&](int, float logit) { least.add(logit); });
    u32 lowest = rank_of(least.over(team));
    if (settings.top_k > 0)
      lowest = threshold(lowest, top, settings.top_k, [](float) { return 1u; });
    if (settings.top_p >= 1) return lowest;
    Sum<float> mass;
    for_tokens(
        [&](int, float logit) { mass.add(rank_of(logit) >= lowest ? expf(scaled(logit)) : 0.0f); });
    constexpr float kWhole = 2147483648.0f;  // a probability of 1
    const float unit = kWhole / mass.over(team);
    const u32 goal = max(static_cast<u32>(settings.top_p * kWhole), 1u);
    return threshold(lowest, top, goal, [&](float logit) {
      return static_cast<u32>(expf(scaled(logit)) * unit + 0.5f);
    });
  }

  // `own` is the likeliest token of this thread's part of the vocabulary. Neighbours that make one
  // of the shortlist's parts may have the same. search(few, bound) fills the shortlist, and says
  // whether this block goes on to draw the token.
  template <class Search>
  DEVICE int sample(const Sampling& settings, int position, Ranked own, Search search) {
    const Ranked likeliest = team.merge(own, Likelier());
    const float top = logit_of(likeliest >> 32);
    if (settings.temperature == 0 || !(fabsf(top) < infinity())) return token_of(likeliest);
    const auto scaled = [&](float logit) { return (logit - top) / settings.temperature; };
    Ranked drawn = 0;
    const auto draw = [&](int token, float logit) {
      drawn =
          Likelier()(drawn, ranked(token, scaled(logit) + noise(settings.seed, position, token)));
    };

    Few few{logits, shared.few, team};
    if (Few::handles(settings) && !search(few, few.kth_of_parts(own, settings.top_k))) return 0;
    if (Few::handles(settings) && few.has_all()) {
      const Ranked kept = few.keep(settings, scaled);
      if (kept != 0) draw(token_of(kept), logit_of(kept >> 32));
    } else {
      const u32 lowest = lowest_kept(settings, likeliest >> 32, scaled);
      for_tokens([&](int token, float logit) {
        if (rank_of(logit) >= lowest) draw(token, logit);
      });
    }
    return token_of(team.merge(drawn, Likelier()));
  }
};

// This step has `appended` some tokens to each row. With kAdvances, the lengths are updated for the
// next step. The host finds a row's last kHistory tokens in `history`.
template <class Kernel>
concept SampleKernel = requires(const Kernel kernel) {
  kernel.vocabulary();
  Kernel::kHistory;
  Kernel::kAdvances;
  kernel.appended();
};

// This is a program's last kernel, and the only one that writes its inputs.
template <SampleKernel Kernel, class Length>
DEVICE void sample_next(const Kernel& kernel, const float* logits, const int* sampling,
                        Length* lengths, int* next, i64* history, bool* seen, float* penalised) {
  using RowSampler = Sampler<Kernel::kThreads, Kernel::vocabulary()>;
  static_assert(sizeof(typename RowSampler::Shared) <= Kernel::kSharedBytes);
  const i64 row = blockIdx.x;
  const Sampling settings = reinterpret_cast<const Sampling*>(sampling)[row];
  const int position = lengths[row] + kernel.appended();
  wait_for_earlier_kernels();
  const i64 start = row * kernel.vocabulary();
  RowSampler sampler{logits + start, shared_memory<typename RowSampler::Shared>()};
  float log_total = 0;
  Ranked own = sampler.weigh(log_total);
  const bool penalises = settings.repetition_penalty != 1;
  if (penalises)
    own = sampler.penalise(seen + start, settings.repetition_penalty, penalised + start);
  const auto search_alone = [](auto& few, float bound) {
    few.find_tokens(bound, 0, 1);
    return true;
  };
  const int token = sampler.sample(settings, position, own, search_alone);
  if (threadIdx.x != 0) return;
  if constexpr (Kernel::kAdvances) lengths[row] = position;
  next[row] = token;
  if (penalises) seen[start + token] = true;
  tell_host(history + (row * Kernel::kHistory + position % Kernel::kHistory),
            record_of(token, logits[start + token] - log_total));
}
