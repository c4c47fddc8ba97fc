// Chooses the next token from logits. codegen/kernels/sample/sample.cuh does the same on the GPU.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tinyfuse {

// One row's settings, laid out as the GPU reads them.
struct Sampling {
  float temperature = 0;  // 0 takes the first of the largest logits
  float top_p = 1;
  int32_t top_k = 0;  // 0 keeps every token
  float repetition_penalty = 1;
  uint64_t seed = 0;
  float min_p = 0;
  int32_t padding = 0;
};
inline constexpr int kSamplingWords = sizeof(Sampling) / 4;

// A 1 for each token of the vocabulary that the sequence has.
std::vector<uint8_t> mark_seen(std::span<const int32_t> text, int64_t vocabulary);

// The logits to sample from. That of a token which is `seen` is divided by the penalty, or
// multiplied if it is negative.
std::vector<float> penalise(std::span<const float> logits, std::span<const uint8_t> seen,
                            float penalty);

// Under the softmax of the logits. It is NaN if any of them is.
float log_probability(std::span<const float> logits, int32_t token);

// Top-k keeps the logits that are at least the k-th largest. Among those, top-p keeps the fewest of
// the largest whose probability at this temperature reaches p, and any that tie with the last.
// Min-p keeps those whose probability is at least that share of the largest. The token is the first
// with the largest (logit - largest logit) / temperature + noise(...) among the kept, which draws
// it with its probability. NaN counts as -inf. `position` is the new token's.
int32_t sample_token(std::span<const float> logits, const Sampling& settings, int32_t position);

// The seed of the prompt at `index` among many. The first has `seed` itself.
uint64_t seed_at(uint64_t seed, int64_t index);

// Gumbel noise that depends on nothing but its arguments.
float noise(uint64_t seed, int32_t position, int32_t token);

}  // namespace tinyfuse
