// Declares Instance: a model on the CPU or a GPU, with its own pool of cache pages. open.h makes
// one.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/load/token_inputs.h"
#include "ir/plan/texts.h"
#include "ir/tensor.h"

namespace tinyfuse {

inline constexpr int64_t kGuessingBatch = 8;  // the most rows in a step that checks guesses

// What the parts of a decode step are predicted to take, in any one unit of time.
struct StepCosts {
  // How many rows a step with chains may have, rising. It is empty if no step can check guesses.
  std::vector<int64_t> chained_rows;
  double step = 0;          // of one row with nothing cached, as it repeats
  double row = 0;           // each further one
  double cached_token = 0;  // that a row attends to
  double draw = 0;          // for each further row with a temperature
  double penalty = 0;       // or with a repetition penalty
  double chain = 0;         // once, for having further rows at all
  double host = 0;          // from a step that does not repeat to the next
};

// For StepCosts. A GPU compiles a program for each, so there are few.
std::vector<int64_t> usual_chained_rows(const LanguageModel& model);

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

  // For a graph with a task. Unless the text `is_alone`, a call of any size takes the same program.
  virtual Tensor encode(const TextCall& call, bool is_alone);
  virtual int64_t texts_in_a_call() const { return 1; }

  // The rest is for language models, and throws an Error for any other graph.
  const LanguageModel& language_model() const;

  // How many tokens a step should read at most: enough to keep the device busy, within its memory.
  virtual int64_t tokens_in_a_step() const = 0;
  virtual StepCosts step_costs() const { return {}; }
  // How much the pools may still grow, and leave the device enough for other work.
  virtual int64_t spare_bytes() const = 0;
  // Makes the pools at least so large. Their pages keep their numbers and their values.
  virtual void grow_cache(const PoolPages& pages) = 0;
  virtual void clear_page(int32_t page, bool in_window) = 0;  // to zeros

  // Starts a step, and needs its rows no longer. With no KV cache, it reads each row's whole text.
  virtual void begin_step(const Step& step);
  // The next repeat's token for each row, or none once the step is over. Unless it `goes_on`, that
  // is after the repeats that are under way. A score gives a token for each target, whose id is 1
  // if the target was the likeliest. An Error ends the step.
  virtual std::vector<Token> next_tokens(bool goes_on);
  virtual Tensor last_logits() { return logits_; }  // of a step that is over: f32[rows, vocabulary]
  // The likeliest token at each target of a score step that has given its tokens.
  virtual std::vector<Token> last_best() { return best_; }

 protected:
  Instance(std::vector<Declared> inputs, std::vector<Requirement> requirements,
           std::optional<LanguageModel> language_model);

  // For a program that is no step: forward, or score where there is no cache.
  virtual Tensors forward(Role role, const Tensors& inputs, const Bindings& sizes) = 0;
  // A step's outputs, for the host to sample from. The default recomputes each row.
  virtual Tensors compute(const Step& step);

 private:
  std::vector<Declared> inputs_;
  std::vector<Requirement> requirements_;
  std::optional<LanguageModel> language_model_;
  Tensor logits_;
  std::vector<Token> tokens_;
  std::vector<Token> best_;
};

}  // namespace tinyfuse
