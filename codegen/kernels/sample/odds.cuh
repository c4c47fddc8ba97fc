// Turns a logit into its odds at a row's temperature, and adds noise to it. The token whose scaled
// logit is largest with Gumbel noise added is a draw from their softmax.
#pragma once

#include "sample/ranked.cuh"

DEVICE u64 mix_bits(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

struct Odds {
  static constexpr u64 kStep = 0x9e3779b97f4a7c15;
  const Sampling& settings;
  const int position;  // of the new token
  const float top;     // the largest logit
  const float per_degree = fminf(1 / settings.temperature, 3e38f);
  const float least_scaled = logf(settings.min_p);
  const u64 stream = mix_bits(settings.seed + kStep * (position + 1));

  // Whether the likeliest token is the only choice.
  DEVICE bool is_settled() const { return settings.temperature == 0 || !(fabsf(top) < infinity()); }
  DEVICE float scaled(float logit) const { return (logit - top) * per_degree; }
  DEVICE bool passes_min_p(float logit) const { return scaled(logit) >= least_scaled; }

  // -log(-log(u)) for a uniform u. The fast log is poor near 1, where a series takes its place.
  DEVICE float noise(int token) const {
    const u32 bits = mix_bits(stream + kStep * (token + 1)) >> 41;
    const float uniform = (static_cast<float>(bits) + 0.5f) / 8388608.0f;
    const float rest = 1 - uniform;
    const float series = rest * (1 + rest * (1.0f / 2 + rest * (1.0f / 3 + rest / 4)));
    return -__logf(rest < 1.0f / 16 ? series : -__logf(uniform));
  }

  DEVICE Ranked perturbed(int token, float logit) const {
    return ranked(token, scaled(logit) + noise(token));
  }
};
