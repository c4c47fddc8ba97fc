// A model that is ready to run, on the CPU or on a GPU. engine/open.h makes one.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "ir/plan.h"
#include "ir/sampling.h"
#include "ir/tensor.h"

namespace tinyfuse {

// Receives each new token, and says whether to go on.
using TokenCallback = std::function<bool(int32_t token)>;

enum class Stop { count, context, callback };

// One thread uses a model at a time. After an Error it can be used again.
class Model {
 public:
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  // The graph as it is written. A language model's ids may be of either integer type.
  Tensors run(Tensors inputs);

  // The rest is for language models, and throws an Error for any other graph.
  const LanguageModel& language_model() const;

  // How likely targets[batch, scored] are after the last `scored` of ids[batch, tokens]: gives
  // scoring::kLogprob and kGreedy. Both are i32. The cache is left alone.
  Tensors score(const Tensor& ids, const Tensor& targets);
  // Enough to keep the device busy, in memory that it can spare.
  virtual int64_t tokens_in_a_batch() const = 0;

  void reset() { length_ = 0; }
  int64_t length() const { return length_; }  // tokens in each row of the cache

  // Adds ids[batch, tokens] to the cache, and gives the logits after the last: f32[batch,
  // vocabulary]. The batch stays the same until `reset`.
  Tensor append(const Tensor& ids);

  // Resets the cache and continues the prompt, until there are `count` new tokens, the text fills
  // the context or the callback declines. The cache is left empty.
  Stop generate(std::span<const int32_t> prompt, int64_t count, const Sampling& sampling,
                const TokenCallback& on_token);

 protected:
  Model(std::vector<Declared> inputs, std::vector<Requirement> requirements,
        std::optional<LanguageModel> language_model);

  // `role` is forward or score.
  virtual Tensors forward(Role role, const Tensors& inputs, const Bindings& sizes) = 0;
  // As `append`, of i32 ids that fit, onto rows that hold `length` tokens.
  virtual Tensor step(const Tensor& ids, int64_t length) = 0;
  // Makes `count` tokens, which fit, unless the callback declines. Says whether it never did. This
  // one samples on the host, and recomputes the prefix if there is no cache.
  virtual bool continue_prompt(const Tensor& prompt, int64_t count, const Sampling& sampling,
                               const TokenCallback& on_token);

 private:
  Tensor recompute(const std::vector<int32_t>& tokens);

  std::vector<Declared> inputs_;
  std::vector<Requirement> requirements_;
  std::optional<LanguageModel> language_model_;
  int64_t batch_ = 0;
  int64_t length_ = 0;
};

// An i32 tensor that holds a copy of the values.
Tensor make_ids(std::span<const int32_t> values, std::vector<int64_t> shape);

// Converts between i32 and i64 ids. Throws an Error if one does not fit.
Tensor convert_ids(const Tensor& ids, DType to);

// The inputs of a step in which row i uses cache slot i, and every row holds `length` tokens.
Tensors step_inputs(const Tensor& ids, int64_t length);

}  // namespace tinyfuse
