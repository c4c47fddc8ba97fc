// Runs a language model's prefill and decode programs through an executor's KV cache.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "ir/eval/sampling.h"
#include "ir/plan/select_program.h"
#include "runtime/executor.h"

namespace tinyfuse {

// Receives each new token, and says whether to go on.
using TokenCallback = std::function<bool(const Token& token)>;
using Note = std::function<void(const std::string&)>;

// The token in a word of step::kHistory.
Token token_in(int64_t record);

// One sequence of a batch. The cache holds all but its last token, which the next step reads.
struct BatchRow {
  int32_t slot = 0;
  std::span<const int32_t> text;
  Sampling sampling;
};

// The ids[rows, width] of a prefill that brings each sequence's cache to that state. What lies past
// a short sequence's end is overwritten before any step reads it.
std::vector<int32_t> padded_prompts(std::span<const BatchRow> rows, int64_t width);
// The width that the longest row needs in such a prefill, and the width that a GPU pads it to.
int64_t least_width(std::span<const BatchRow> rows);
int64_t padded_width(std::span<const BatchRow> rows, const LanguageModel& model);

// The ids that a Stepper is given must fit the cache. Each call ends with the stream idle.
class Stepper {
 public:
  Stepper(Executor& executor, DecodeMode schedule, Note note);

  // Adds ids[batch, tokens] to rows that hold `length` tokens. Row i uses cache slot i. Gives the
  // likeliest token after the first row.
  Token step(std::span<const int32_t> ids, int64_t batch, int64_t length);

  // Makes up to `count` tokens after `text`, whose first `cached` tokens, but not all, are in the
  // cache. Returns false if the callback stopped it.
  bool generate(std::span<const int32_t> text, int64_t cached, int64_t count,
                const Sampling& sampling, const TokenCallback& on_token);

  // Copies the latest step's logits, for as many rows as fill `logits`.
  void read_logits(std::span<float> logits) const;

  // As the methods of these names in engine/run/instance.h. They are in stepper_batch.cpp.
  void begin_batch(int64_t size);
  void start_rows(std::span<const BatchRow> rows);
  std::vector<Token> advance_rows(std::span<const BatchRow> rows, int64_t steps);

 private:
  // What a step reads of one row, beside its ids.
  struct RowInputs {
    int32_t slot = 0;
    int32_t length = 0;
    Sampling sampling;
  };

  struct StepShape {
    int64_t batch = 1;
    int64_t tokens = 1;
    int64_t length = 0;  // that the longest row holds already
  };

  // A step that is ready to repeat.
  struct BoundStep {
    BoundProgram program;
    CudaGraph graph;  // of a decode step's launches
  };

  void upload(std::span<const int32_t> ids, std::span<const RowInputs> rows);
  void upload_seen(std::span<const int32_t> text, int64_t row);
  Selection select(const StepShape& shape, const StepShape& like) const;
  const BoundStep& bound_step(const Selection& selection);
  int64_t enqueue(const StepShape& shape, int64_t most_steps = 1,
                  const std::optional<StepShape>& like = std::nullopt);
  std::optional<Token> await_token(int64_t position) const;
  bool stream_tokens(int64_t length, int64_t count, const TokenCallback& on_token);

  Executor& executor_;
  const LanguageModel& model_;
  DecodeMode schedule_;
  Note note_;
  // A batch runs the programs that handle these shapes, whatever its rows are.
  StepShape largest_prefill_;
  StepShape largest_decode_;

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
