// Gives the sampling templates a row's settings, tokens ordered by their logits, and the sums
// behind a log-probability.
#pragma once

#include "base/team.cuh"

struct Sampling {
  float temperature;
  float top_p;
  int top_k;
  float repetition_penalty;
  u64 seed;
  float min_p;
  int padding;
};

DEVICE bool penalises(const Sampling& settings) { return settings.repetition_penalty != 1; }

// An unsigned number in the same order as the float.
DEVICE u32 rank_of(float x) {
  const u32 bits = __float_as_uint(x + 0.0f);  // -0 ties with 0
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float logit_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank); }

// A token and its logit, as one number that is largest for the first of the likeliest tokens.
using Ranked = u64;
DEVICE Ranked ranked(int token, float logit) {
  return u64{rank_of(logit)} << 32 | static_cast<u32>(~token);
}
DEVICE int token_of(Ranked token) { return ~static_cast<int>(token); }

struct Likelier {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// A mass is a sum of exp(logit - origin), where the origin follows the largest logit. It stays
// finite, so that logits of -inf weigh nothing. A NaN reaches the token's log-probability, which
// is how the host learns of it.
DEVICE float origin_at(float top) { return fmaxf(top, -3e38f); }
DEVICE float origin_at(Ranked likeliest) { return origin_at(logit_of(likeliest >> 32)); }
DEVICE float mass_of(float logit, float origin) { return exp_fast(logit - origin); }

// The log of a team's whole mass, from each thread's.
template <class Team>
DEVICE float log_of_total(Team& team, float origin, float mass) {
  const float top = team.merge(origin, Likelier());
  return top + logf(team.merge(mass * mass_of(origin, top), Add()));
}

// What the host reads of a new token. It is one word, so both halves arrive together.
DEVICE i64 record_of(int token, float logprob) {
  return u64{__float_as_uint(logprob)} << 32 | static_cast<u32>(token);
}
