// A model that is ready to run on the CPU or on a GPU, with a KV cache of its own.
// engine/run/open.h makes one.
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

  // One that shares the weights and kernels, and nothing else. Any thread may ask at any time.
  virtual std::unique_ptr<Instance> another() const = 0;

  // The graph as it is written. A language model's ids may be of either integer type.
  Tensors run(Tensors inputs);

  // The rest is for language models, and throws an Error for any other graph.
  const LanguageModel& language_model() const;

  // How likely targets[batch, scored] are after the last `scored` of ids[batch, tokens]: gives
  // scoring::kLogprob and kGreedy. Both are i32. The cache is left alone.
  Tensors score(const Tensor& ids, const Tensor& targets);
  // Enough to keep the device busy, in memory that it can spare.
  virtual int64_t tokens_in_a_batch() const = 0;

  void reset();                               // empties the cache
  int64_t length() const { return length_; }  // tokens in each row of the cache

  // Adds ids[batch, tokens] to the cache, and gives the logits after the last: f32[batch,
  // vocabulary]. The batch stays the same until `reset`.
  Tensor append(const Tensor& ids);

  // Continues the prompt, until there are `count` new tokens, the text fills the context or the
  // callback declines. The cache keeps the text for the next call, which reads only what is new.
  // `append` starts afresh after it. Logits that are NaN are an Error.
  Continuation generate(std::span<const int32_t> prompt, int64_t count, const Sampling& sampling,
                        const TokenCallback& on_token);

  // Gives the cache over to a batch of up to `size` texts that come and go, each in a slot below
  // that number, and takes all the memory for it. engine/generate/scheduler.h drives the two below.
  virtual void begin_batch(int64_t size);
  // Fills the slots of new texts. At their padded_width, they keep to contexts_in_a_prefill.
  virtual void start_rows(std::span<const BatchRow> /*rows*/) {}
  // Gives the next tokens[rows, steps] of all the batch's texts, for at least one step and at most
  // `most_steps`, which the context must hold. This one recomputes each text, for want of a cache.
  virtual std::vector<Token> advance_rows(std::span<const BatchRow> rows, int64_t most_steps);

 protected:
  Instance(std::vector<Declared> inputs, std::vector<Requirement> requirements,
           std::optional<LanguageModel> language_model);

  // `role` is forward or score.
  virtual Tensors forward(Role role, const Tensors& inputs, const Bindings& sizes) = 0;
  // As `append`, of i32 ids that fit, onto rows that hold `length` tokens.
  virtual Tensor step(const Tensor& ids, int64_t length) = 0;
  // As Stepper::generate. This one samples on the host, and recomputes the text if there is no
  // cache.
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
