// Runs a language model's prefill and decode programs through an executor's KV cache.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "ir/sampling.h"
#include "ir/select_program.h"
#include "runtime/executor.h"

namespace tinyfuse {

// Receives each new token, and says whether to go on.
using TokenCallback = std::function<bool(const Token& token)>;
using Note = std::function<void(const std::string&)>;

// The token in a word of step::kHistory.
Token token_in(int64_t record);

// The ids that it is given must fit the cache. Each call ends with the stream idle.
class Stepper {
 public:
  Stepper(Executor& executor, Schedule schedule, Note note);

  // Adds ids[batch, tokens] to rows that hold `length` tokens. Row i uses cache slot i. Gives the
  // likeliest token after the first row.
  Token step(std::span<const int32_t> ids, int64_t batch, int64_t length);

  // Makes up to `count` tokens after `text`, whose first `cached` tokens, but not all, are in the
  // cache. Says whether the callback never declined.
  bool generate(std::span<const int32_t> text, int64_t cached, int64_t count,
                const Sampling& sampling, const TokenCallback& on_token);

  // Those of the latest step, for as many rows as fill `logits`.
  void read_logits(std::span<float> logits) const;

 private:
  // A step that is ready to repeat.
  struct BoundStep {
    BoundProgram program;
    CudaGraph graph;  // of a decode step's launches
  };

  void upload(std::span<const int32_t> ids, int64_t batch, int64_t length,
              const Sampling& sampling);
  void upload_seen(std::span<const int32_t> text);
  const BoundStep& bound_step(const Selection& selection);
  int64_t enqueue(int64_t batch, int64_t tokens, int64_t length, int64_t most_steps = 1);
  std::optional<Token> await_token(int64_t position) const;
  bool stream_tokens(int64_t length, int64_t count, const TokenCallback& on_token);

  Executor& executor_;
  const LanguageModel& model_;
  Schedule schedule_;
  Note note_;

  // Sized for the largest step.
  DeviceMemory inputs_;  // side by side with the ids last, so that one copy sends them all
  DeviceMemory seen_;
  DeviceMemory logits_;
  DeviceMemory penalised_;
  SharedWords history_;
  CallAddresses call_;
  // Kept until their copies have run.
  std::vector<int32_t> host_inputs_;
  std::vector<uint8_t> host_seen_;

  std::map<std::pair<int, Bindings>, BoundStep> bound_;  // by program and sizes
  int64_t epoch_ = 0;                                    // the executor's, when they were bound
};

}  // namespace tinyfuse
