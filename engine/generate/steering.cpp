// Adjusts a row's logits, and samples from them as the CPU does.
#include "engine/generate/steering.h"

#include <algorithm>
#include <cmath>

namespace tinyfuse {

int32_t steer(const Steering& steering, const Sampling& sampling, std::span<const int32_t> text,
              int64_t prompt_tokens, std::span<const float> logits) {
  std::vector<float> adjusted =
      penalise(logits, mark_seen(text, std::ssize(logits)), sampling.repetition_penalty);
  for (const auto& [token, bias] : steering.logit_bias) adjusted[token] += bias;
  const std::span<const int32_t> generated = text.subspan(prompt_tokens);
  std::vector<bool> is_present(logits.size());
  for (const int32_t token : generated) {
    adjusted[token] -= steering.frequency_penalty;
    if (!is_present[token]) adjusted[token] -= steering.presence_penalty;
    is_present[token] = true;
  }
  if (steering.allowed) {
    std::vector<uint8_t> bits = steering.allowed(generated);
    bits.resize(logits.size() / 8 + 1);
    for (size_t token = 0; token < logits.size(); ++token) {
      if ((bits[token / 8] >> token % 8 & 1) == 0) adjusted[token] = -INFINITY;
    }
  }
  return sample_token(adjusted, sampling, static_cast<int32_t>(text.size()));
}

std::vector<Token> likeliest_tokens(std::span<const float> logits, int64_t count, float log_total) {
  std::vector<Token> best;
  for (int32_t token = 0; count > 0 && token < logits.size(); ++token) {
    const float logprob = logits[token] - log_total;
    if (best.size() == count && logprob <= best.back().logprob) continue;
    if (best.size() == count) best.pop_back();
    best.insert(std::ranges::upper_bound(best, logprob, std::greater(), &Token::logprob),
                {token, logprob});
  }
  return best;
}

}  // namespace tinyfuse
