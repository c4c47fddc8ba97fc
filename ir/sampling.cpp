// Samples on the CPU: top-k and top-p as a threshold on the logits, then the Gumbel-max trick.
#include "ir/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

namespace tinyfuse {
namespace {

constexpr float kFloatInfinity = std::numeric_limits<float>::infinity();
constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// The finaliser of splitmix64.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

uint64_t noise_bits(uint64_t seed, int32_t position, int32_t token) {
  const uint64_t stream = mix(seed + kGolden * (static_cast<uint64_t>(position) + 1));
  return mix(stream + kGolden * (static_cast<uint64_t>(token) + 1));
}

// The smallest logit that is kept.
float threshold(std::vector<float> logits, float largest, const Sampling& settings) {
  float smallest = -kFloatInfinity;
  if (settings.top_k > 0 && settings.top_k < logits.size()) {
    const auto kth = logits.begin() + settings.top_k - 1;
    std::nth_element(logits.begin(), kth, logits.end(), std::greater<>());
    smallest = *kth;
    std::erase_if(logits, [&](float logit) { return logit < smallest; });
  }
  if (settings.top_p >= 1) return smallest;

  const auto weight = [&](float logit) {
    return std::exp((logit - largest) / settings.temperature);
  };
  double total = 0;
  for (const float logit : logits) total += weight(logit);
  // Tokens below this weigh too little to be needed, even all together. Most are, and go unsorted.
  const double negligible = (1 - settings.top_p) * total / static_cast<double>(2 * logits.size());
  const double least = largest + settings.temperature * std::log(negligible);
  std::erase_if(logits, [&](float logit) { return logit < least; });
  std::sort(logits.begin(), logits.end(), std::greater<>());
  double kept = 0;
  for (const float logit : logits) {
    kept += weight(logit);
    if (kept >= settings.top_p * total) return logit;
  }
  return smallest;
}

}  // namespace

uint64_t seed_at(uint64_t seed, int64_t index) { return seed ^ mix(index); }

float noise(uint64_t seed, int32_t position, int32_t token) {
  const uint64_t bits = noise_bits(seed, position, token);
  // 23 bits and a half are exact in f32, and strictly between 0 and 1.
  const float uniform = (static_cast<float>(bits >> 41) + 0.5f) / 8388608.0f;
  return -std::log(-std::log(uniform));
}

std::vector<uint8_t> mark_seen(std::span<const int32_t> text, int64_t vocabulary) {
  std::vector<uint8_t> seen(vocabulary);
  for (const int32_t token : text) {
    if (token >= 0 && token < vocabulary) seen[token] = 1;
  }
  return seen;
}

std::vector<float> penalise(std::span<const float> logits, std::span<const uint8_t> seen,
                            float penalty) {
  std::vector<float> result(logits.begin(), logits.end());
  for (size_t token = 0; token < result.size(); ++token) {
    float& logit = result[token];
    if (seen[token] != 0) logit = logit < 0 ? logit * penalty : logit / penalty;
  }
  return result;
}

float log_probability(std::span<const float> logits, int32_t token) {
  float largest = -kFloatInfinity;
  for (const float logit : logits) largest = std::fmax(largest, logit);
  double mass = 0;
  for (const float logit : logits) mass += std::exp(logit - largest);
  return static_cast<float>(logits[token] - largest - std::log(mass));
}

int32_t sample_token(std::span<const float> logits, const Sampling& settings, int32_t position) {
  std::vector<float> clean(logits.begin(), logits.end());
  std::ranges::replace_if(
      clean, [](float logit) { return std::isnan(logit); }, -kFloatInfinity);
  const auto largest = std::ranges::max_element(clean);
  auto chosen = static_cast<int32_t>(largest - clean.begin());
  if (clean.empty() || settings.temperature <= 0 || std::isinf(*largest)) return chosen;

  const float smallest = threshold(clean, *largest, settings);
  const float least_scaled = std::log(settings.min_p);
  float best = -kFloatInfinity;
  for (int32_t token = 0; token < clean.size(); ++token) {
    const float scaled = (clean[token] - *largest) / settings.temperature;
    if (clean[token] < smallest || scaled < least_scaled) continue;
    // Each leading 1 of its bits adds at most log(2) to the noise, so few tokens need logarithms.
    const int ones = std::countl_one(noise_bits(settings.seed, position, token));
    if (scaled + 0.7f * static_cast<float>(ones + 1) < best) continue;
    const float score = scaled + noise(settings.seed, position, token);
    if (score > best) {
      best = score;
      chosen = token;
    }
  }
  return chosen;
}

}  // namespace tinyfuse
