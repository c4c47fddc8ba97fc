// Chooses tokens on the host, for the settings that the sampling kernels do not have.
#pragma once

#include <functional>
#include <map>

#include "ir/sampling.h"
#include "tinyfuse/types.h"

namespace tinyfuse {

// A request with any of these is steered: the host reads its logits after every step.
struct Steering {
  float frequency_penalty = 0;  // off a token's logit, for each time that it has been generated
  float presence_penalty = 0;   // the same, but once
  std::map<int32_t, float> logit_bias;
  int32_t top_logprobs = 0;  // how many of the likeliest tokens to report at each position
  // Gives a bit for each token that may follow those generated so far. It may throw an Error.
  std::function<std::vector<uint8_t>(std::span<const int32_t> generated)> allowed;

  bool changes_logits() const {
    return frequency_penalty != 0 || presence_penalty != 0 || !logit_bias.empty() || allowed;
  }
  bool needs_logits() const { return changes_logits() || top_logprobs > 0; }
};

// The token after `text`, which is a prompt and then what was generated.
int32_t steer(const Steering& steering, const Sampling& sampling, std::span<const int32_t> text,
              int64_t prompt_tokens, std::span<const float> logits);

// The likeliest first, and of equals the lower id. A log-probability is a logit less `log_total`.
std::vector<Token> likeliest_tokens(std::span<const float> logits, int64_t count, float log_total);

}  // namespace tinyfuse
