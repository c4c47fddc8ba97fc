// Implements what CPU and GPU instances share: call checks, and generation with host sampling.
#include "engine/run/instance.h"

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace tinyfuse {
namespace {

void check_fits(int64_t tokens, int64_t capacity) {
  if (tokens > capacity) fail("the text has {} tokens, but the context holds {}", tokens, capacity);
}

std::span<const float> last_row(const Tensor& logits, int64_t vocabulary) {
  return std::span<const float>(logits.as<float>(), logits.count()).last(vocabulary);
}

}  // namespace

Token choose_token(std::span<const float> logits, std::span<const int32_t> text,
                   const Sampling& sampling) {
  const int32_t token = sample_token(
      penalise(logits, mark_seen(text, std::ssize(logits)), sampling.repetition_penalty), sampling,
      static_cast<int32_t>(text.size()));
  return {token, log_probability(logits, token)};
}

Instance::Instance(std::vector<Declared> inputs, std::vector<Requirement> requirements,
                   std::optional<LanguageModel> language_model)
    : inputs_(std::move(inputs)),
      requirements_(std::move(requirements)),
      language_model_(std::move(language_model)) {}

Tensors Instance::run(Tensors inputs) {
  if (language_model_) {
    const auto ids = inputs.find(language_model_->input);
    if (ids != inputs.end()) ids->second = convert_ids(ids->second, inputs_.front().type.dtype);
  }
  return forward(Role::forward, inputs, bind_sizes(inputs_, requirements_, inputs));
}

const LanguageModel& Instance::language_model() const {
  if (!language_model_) fail("the graph is not a language model");
  return *language_model_;
}

Tensors Instance::score(const Tensor& ids, const Tensor& targets) {
  const LanguageModel& model = language_model();
  Tensors inputs = {{model.input, convert_ids(ids, inputs_.front().type.dtype)}};
  Bindings sizes = bind_sizes(inputs_, requirements_, inputs);
  if (targets.dtype != DType::i32 || targets.shape.size() != 2 || targets.count() == 0 ||
      targets.shape[0] != ids.shape[0] || targets.shape[1] > ids.shape[1]) {
    fail("the targets {} do not follow the ids {}", to_string(targets.type()),
         to_string(ids.type()));
  }
  with_error_context("the targets",
                     [&] { check_ids(std::span(targets.as<int32_t>(), targets.count()), model); });
  inputs[scoring::kTargets] = targets;
  sizes[scoring::kScored] = targets.shape[1];
  return forward(Role::score, inputs, sizes);
}

void Instance::reset() {
  length_ = 0;
  cached_.clear();
}

Tensor Instance::append(const Tensor& ids) {
  const LanguageModel& model = language_model();
  if (!model.cache_obstacle.empty()) fail("the model has no KV cache: {}", model.cache_obstacle);
  if (!is_integer(ids.dtype) || ids.shape.size() != 2 || ids.count() == 0) {
    fail("ids must be integers [batch, tokens] and not empty, but are {}", to_string(ids.type()));
  }
  const int64_t batch = ids.shape[0];
  if (batch > model.max_batch) {
    fail("the batch has {} rows, but the cache holds {}. Raise [[max_batch]].", batch,
         model.max_batch);
  }
  if (length_ > 0 && batch != batch_) {
    fail("the batch has {} rows, but the cache was filled with {}. Reset it first.", batch, batch_);
  }
  check_fits(length_ + ids.shape[1], model.capacity);
  cached_.clear();
  Tensor logits = step(convert_ids(ids, DType::i32), length_);
  logits.shape = {batch, model.vocabulary};
  batch_ = batch;
  length_ += ids.shape[1];
  return logits;
}

Continuation Instance::generate(std::span<const int32_t> prompt, int64_t count,
                                const Sampling& sampling, const TokenCallback& on_token) {
  const LanguageModel& model = language_model();
  const int64_t length = std::ssize(prompt);
  if (length == 0) fail("the prompt has no tokens");
  check_fits(length, model.capacity);
  const int64_t fitting = std::min(count, model.capacity - length);
  const StopReason at_end = fitting < count ? StopReason::context : StopReason::length;
  length_ = 0;
  if (fitting <= 0) return {at_end, 0};

  // The prompt's last token is always run again, since its logits are not kept. A failure leaves
  // the cache empty.
  const std::vector<int32_t> earlier = std::exchange(cached_, {});
  const int64_t reused =
      std::mismatch(earlier.begin(), earlier.end(), prompt.begin(), prompt.end() - 1).first -
      earlier.begin();
  std::vector<int32_t> text(prompt.begin(), prompt.end());
  const bool completed = continue_text(prompt, reused, fitting, sampling, [&](const Token& token) {
    check_logprob(token.logprob, model);
    text.push_back(token.id);
    return on_token(token);
  });
  text.pop_back();  // the last token may not be in the cache
  if (model.cache_obstacle.empty()) cached_ = std::move(text);
  return {completed ? at_end : StopReason::cancelled, reused};
}

void Instance::begin_batch(int64_t size) {
  if (size < 1 || size > language_model().max_batch) internal_error("no room for {} rows", size);
  reset();
}

std::vector<Token> Instance::advance_rows(std::span<const BatchRow> rows, int64_t /*most_steps*/) {
  std::vector<Token> tokens;
  for (const BatchRow& row : rows) {
    const Tensor logits = recompute(row.text);
    tokens.push_back(
        choose_token(last_row(logits, language_model().vocabulary), row.text, row.sampling));
  }
  return tokens;
}

Tensor Instance::recompute(std::span<const int32_t> text) {
  const Tensor ids = make_ids(text, {1, std::ssize(text)});
  return convert(run({{language_model().input, ids}}).at(step::kLogits), DType::f32);
}

bool Instance::continue_text(std::span<const int32_t> text, int64_t cached, int64_t count,
                             const Sampling& sampling, const TokenCallback& on_token) {
  const LanguageModel& model = language_model();
  std::vector<int32_t> tokens(text.begin(), text.end());
  for (int64_t made = 0; made < count; ++made) {
    const auto length = static_cast<int32_t>(tokens.size());
    const Tensor uncached = make_ids(std::span(tokens).subspan(cached), {1, length - cached});
    const Tensor logits = model.cache_obstacle.empty() ? step(uncached, cached) : recompute(tokens);
    const Token token = choose_token(last_row(logits, model.vocabulary), tokens, sampling);
    if (!on_token(token)) return false;
    tokens.push_back(token.id);
    cached = length;
  }
  return true;
}

}  // namespace tinyfuse
