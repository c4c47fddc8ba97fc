// Finds the top k tokens for a small k, in one pass over the logits.
//
// The threads know the likeliest token of 128 parts of the vocabulary. The k-th of those is no
// likelier than the k-th of all, so the few tokens that reach it include the top k. Each gets a
// thread, which compares it with the others. Their order varies, and nothing depends on it.
#pragma once

#include "sample/odds.cuh"

template <int Threads, int Vocabulary>
struct Shortlist {
  static constexpr int kVocabulary = Vocabulary;
  static constexpr int kParts = 128;
  static constexpr int kLargestK = 100;
  static constexpr int kMostTokens = 256;
  struct Shared {
    alignas(16) u32 of_parts[kParts];
    int tokens[kMostTokens];
    Vector<u32, 2> rivals[kMostTokens];  // each one's rank and weight
    int count;
  };

  DEVICE static bool handles(const Sampling& settings) {
    return settings.top_k > 0 && settings.top_k <= kLargestK;
  }

  const float* logits;
  Shared& shared;
  Team<Threads>& team;

  DEVICE float kth_of_parts(Ranked own, int k) {
    constexpr int kLanes = Threads / kParts;  // that make a part, and share its comparisons
    const u32 rank = merge_lanes<kLanes>(static_cast<u32>(own >> 32), Likelier());
    if (team.rank % kLanes == 0) shared.of_parts[team.rank / kLanes] = rank;
    if (team.rank == 0) shared.count = 0;
    sync_threads<Threads>();
    int above = 0;
#pragma unroll 4
    for (int first = team.rank % kLanes * 4; first < kParts; first += kLanes * 4) {
      const Vector<u32, 4> others = load<4>(&shared.of_parts[first]);
#pragma unroll
      for (int i = 0; i < 4; ++i) above += others[i] > rank;
    }
    const u32 if_among_k = merge_lanes<kLanes>(above, Add()) < k ? rank : ~0u;
    const u32 kth = team.merge(if_among_k, [](u32 a, u32 b) { return min(a, b); });
    return fmaxf(logit_of(kth), -infinity());
  }

  DEVICE void add(int token) {
    const int place = atomicAdd(&shared.count, 1);
    if (place < kMostTokens) shared.tokens[place] = token;
  }

  // Searches one of `shares` interleaved shares of the logits. A row need not start on a packet,
  // but the first row does.
  DEVICE void find_tokens(float bound, int share, int shares) {
    constexpr int kEach = ceil_div(Vocabulary / 4 + 1, Threads);
    constexpr int kBatch = ceil_div(kEach, ceil_div(kEach, Threads > 256 ? 7 : 13));
    constexpr int kSpan = kBatch * Threads;
    const int before = reinterpret_cast<u64>(logits) / 4 % 4;
    const int packets = (before + Vocabulary) / 4;
#pragma unroll 1
    for (int first = share * kSpan + team.rank; first < packets; first += shares * kSpan) {
      Packet batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        batch[i] = load_once(logits - before + 4 * min(first + i * Threads, packets - 1));
      u64 reaching = 0;
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) {
        if (__uint_as_float(batch[i / 4].words[i % 4]) >= bound) reaching |= u64{1} << i;
      }
      for (; reaching != 0; reaching &= reaching - 1) {
        const int i = __ffsll(reaching) - 1;
        const int at = 4 * (first + i / 4 * Threads) + i % 4;
        if (at >= before && at < 4 * packets) add(at - before);
      }
    }
    const int of_rest = max(4 * packets - before, 0) + team.rank;
    if (share == 0 && of_rest < Vocabulary) add(of_rest);
    sync_threads<Threads>();
  }

  // A full list may have lost some.
  DEVICE bool has_all() const { return shared.count < kMostTokens; }

  // Draws among the listed tokens that the settings keep.
  DEVICE int draw(const Odds& odds) {
    const Sampling& settings = odds.settings;
    constexpr float kWhole = 1 << 23;  // the likeliest token's weight; all of them fit in 32 bits
    const bool has_token = team.rank < shared.count;
    const int token = has_token ? shared.tokens[team.rank] : 0;
    const float logit = has_token ? fmaxf(logits[token], -infinity()) : -infinity();
    const u32 weight = static_cast<u32>(expf(odds.scaled(logit)) * kWhole + 0.5f);
    if (team.rank < kMostTokens) shared.rivals[team.rank] = {rank_of(logit), weight};
    sync_threads<Threads>();
    int above = 0;
    u32 weight_above = 0;
#pragma unroll 1
    for (int first = 0; has_token && first < shared.count; first += 8) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Vector<u32, 2> rival = shared.rivals[first + i];
        above += rival[0] > rank_of(logit);
        weight_above += rival[0] > rank_of(logit) ? rival[1] : 0;
      }
    }
    const bool in_top_k = has_token && above < settings.top_k;
    const u32 mass = team.merge(in_top_k ? weight : 0, Add());
    const bool in_top_p = settings.top_p >= 1 || weight_above < settings.top_p * mass;
    const bool is_kept = in_top_k && in_top_p && odds.passes_min_p(logit);
    return token_of(team.merge(is_kept ? odds.perturbed(token, logit) : 0, Likelier()));
  }
};
