// Declares Instance: a model on the CPU or a GPU, with its own KV cache. open.h makes one.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/load/token_inputs.h"
#include "ir/eval/sampling.h"
#include "ir/plan/plan.h"
#include "ir/tensor.h"
#include "runtime/stepper.h"

namespace tinyfuse {

struct Continuation {
  StopReason stop_reason;  // length, context or cancelled
  int64_t reused_tokens;   // of the prompt, which the cache held already
};

// One thread uses an instance at a time. After an Error it can be used again.
class Instance {
 public:
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  virtual ~Instance() = default;

  // A new instance that shares only the weights and kernels. Thread-safe.
  virtual std::unique_ptr<Instance> another() const = 0;

  // Runs the graph as it is written. A language model's ids may be of either integer type.
  Tensors run(Tensors inputs);

  // The rest is for language models, and throws an Error for any other graph.
  const LanguageModel& language_model() const;

  // How likely targets[batch, scored] are after the last `scored` of ids[batch, tokens]: gives
  // scoring::kLogprob and kGreedy. Both are i32. The cache is left alone.
  Tensors score(const Tensor& ids, const Tensor& targets);
  // How many tokens to score at once: enough to keep the device busy, within its memory.
  virtual int64_t tokens_in_a_batch() const = 0;

  void reset();                               // empties the cache
  int64_t length() const { return length_; }  // tokens in each row of the cache

  // Adds ids[batch, tokens] to the cache, and gives the logits after the last: f32[batch,
  // vocabulary]. The batch stays the same until `reset`.
  Tensor append(const Tensor& ids);

  // Continues the prompt until there are `count` new tokens, the context is full or the callback
  // returns false. The cache keeps the sequence, so the next call prefills only what is new.
  // `append` starts afresh after it. Logits that are NaN are an Error.
  Continuation generate(std::span<const int32_t> prompt, int64_t count, const Sampling& sampling,
                        const TokenCallback& on_token);

  // Starts continuous batching of up to `size` sequences, each in a cache slot below that number,
  // and allocates all its memory. engine/generate/scheduler.h drives the two methods below.
  virtual void begin_batch(int64_t size);
  // Prefills new sequences' slots. At their padded_width, they must fit contexts_in_a_prefill.
  virtual void start_rows(std::span<const BatchRow> /*rows*/) {}
  // Decodes all the batch's sequences for 1 to `most_steps` steps, which the context must hold, and
  // gives tokens[rows, steps]. The default has no KV cache, and recomputes each sequence.
  virtual std::vector<Token> advance_rows(std::span<const BatchRow> rows, int64_t most_steps);

 protected:
  Instance(std::vector<Declared> inputs, std::vector<Requirement> requirements,
           std::optional<LanguageModel> language_model);

  // `role` is forward or score.
  virtual Tensors forward(Role role, const Tensors& inputs, const Bindings& sizes) = 0;
  // As `append`, of i32 ids that fit, onto rows that hold `length` tokens.
  virtual Tensor step(const Tensor& ids, int64_t length) = 0;
  // As Stepper::generate. The default samples on the host, and recomputes if there is no cache.
  virtual bool continue_text(std::span<const int32_t> text, int64_t cached, int64_t count,
                             const Sampling& sampling, const TokenCallback& on_token);

 private:
  Tensor recompute(std::span<const int32_t> text);

  std::vector<Declared> inputs_;
  std::vector<Requirement> requirements_;
  std::optional<LanguageModel> language_model_;
  int64_t batch_ = 0;
  int64_t length_ = 0;
  std::vector<int32_t> cached_;  // what `generate` left in the first row
};

// The token after `text`, by the logits of its last position.
Token choose_token(std::span<const float> logits, std::span<const int32_t> text,
                   const Sampling& sampling);

}  // namespace tinyfuse
