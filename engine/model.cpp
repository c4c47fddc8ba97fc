// What the CPU and the GPU share: checking a call, and generation that samples on the host.
#include "engine/model.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"

namespace tinyfuse {
namespace {

void check_fits(int64_t tokens, int64_t capacity) {
  if (tokens > capacity) fail("the text has {} tokens, but the context holds {}", tokens, capacity);
}

}  // namespace

Tensor make_ids(std::span<const int32_t> values, std::vector<int64_t> shape) {
  Tensor ids = Tensor::zeros(DType::i32, std::move(shape));
  if (ids.count() != values.size()) internal_error("the ids do not fill {}", to_string(ids.type()));
  std::copy(values.begin(), values.end(), ids.as<int32_t>());
  return ids;
}

Tensor convert_ids(const Tensor& ids, DType to) {
  if (!is_integer(ids.dtype) || ids.dtype == to) return ids;
  Tensor converted = convert(ids, to);
  for (int64_t i = 0, count = ids.count(); i < count; ++i) {
    if (converted.get(i) != ids.get(i)) {
      fail("the token id {} does not fit in {}", to_string(ids.get(i)), name_of(to));
    }
  }
  return converted;
}

Tensors step_inputs(const Tensor& ids, int64_t length) {
  const int64_t batch = ids.shape[0];
  std::vector<int32_t> slots(batch);
  std::iota(slots.begin(), slots.end(), 0);
  const std::vector<int32_t> lengths(batch, static_cast<int32_t>(length));
  return {{step::kIds, ids},
          {step::kSlots, make_ids(slots, {batch})},
          {step::kLengths, make_ids(lengths, {batch})}};
}

Model::Model(std::vector<Declared> inputs, std::vector<Requirement> requirements,
             std::optional<LanguageModel> language_model)
    : inputs_(std::move(inputs)),
      requirements_(std::move(requirements)),
      language_model_(std::move(language_model)) {}

Tensors Model::run(Tensors inputs) {
  if (language_model_) {
    const auto ids = inputs.find(language_model_->input);
    if (ids != inputs.end()) ids->second = convert_ids(ids->second, inputs_.front().type.dtype);
  }
  return forward(Role::forward, inputs, bind_sizes(inputs_, requirements_, inputs));
}

const LanguageModel& Model::language_model() const {
  if (!language_model_) fail("the graph is not a language model");
  return *language_model_;
}

Tensors Model::score(const Tensor& ids, const Tensor& targets) {
  const LanguageModel& model = language_model();
  Tensors inputs = {{model.input, convert_ids(ids, inputs_.front().type.dtype)}};
  Bindings sizes = bind_sizes(inputs_, requirements_, inputs);
  if (targets.dtype != DType::i32 || targets.shape.size() != 2 || targets.count() == 0 ||
      targets.shape[0] != ids.shape[0] || targets.shape[1] > ids.shape[1]) {
    fail("the targets {} do not follow the ids {}", to_string(targets.type()),
         to_string(ids.type()));
  }
  for (const int32_t target : std::span(targets.as<int32_t>(), targets.count())) {
    if (target < 0 || target >= model.vocabulary)
      fail("the target {} is outside the vocabulary of {}", target, model.vocabulary);
  }
  inputs[scoring::kTargets] = targets;
  sizes[scoring::kScored] = targets.shape[1];
  return forward(Role::score, inputs, sizes);
}

Tensor Model::append(const Tensor& ids) {
  const LanguageModel& model = language_model();
  if (!model.cache_obstacle.empty()) fail("the model has no KV cache: {}", model.cache_obstacle);
  if (!is_integer(ids.dtype) || ids.shape.size() != 2 || ids.count() == 0) {
    fail("ids must be integers [batch, tokens] and not empty, but are {}", to_string(ids.type()));
  }
  const int64_t batch = ids.shape[0];
  if (batch > model.max_batch) {
    fail("the batch has {} rows, but the cache holds {}. Raise --max-batch.", batch,
         model.max_batch);
  }
  if (length_ > 0 && batch != batch_) {
    fail("the batch has {} rows, but the cache was filled with {}. Reset it first.", batch, batch_);
  }
  check_fits(length_ + ids.shape[1], model.capacity);
  Tensor logits = step(convert_ids(ids, DType::i32), length_);
  logits.shape = {batch, model.vocabulary};
  batch_ = batch;
  length_ += ids.shape[1];
  return logits;
}

Stop Model::generate(std::span<const int32_t> prompt, int64_t count, const Sampling& sampling,
                     const TokenCallback& on_token) {
  const int64_t capacity = language_model().capacity;
  const auto length = static_cast<int64_t>(prompt.size());
  if (length == 0) fail("the prompt has no tokens");
  check_fits(length, capacity);
  reset();
  const int64_t fitting = std::min(count, capacity - length);
  if (fitting > 0 && !continue_prompt(make_ids(prompt, {1, length}), fitting, sampling, on_token)) {
    return Stop::callback;
  }
  return fitting < count ? Stop::context : Stop::count;
}

Tensor Model::recompute(const std::vector<int32_t>& tokens) {
  const Tensor ids = make_ids(tokens, {1, static_cast<int64_t>(tokens.size())});
  return run({{language_model().input, ids}}).at(step::kLogits);
}

bool Model::continue_prompt(const Tensor& prompt, int64_t count, const Sampling& sampling,
                            const TokenCallback& on_token) {
  const LanguageModel& model = language_model();
  std::vector<int32_t> tokens(prompt.as<int32_t>(), prompt.as<int32_t>() + prompt.count());
  Tensor uncached = prompt;
  for (int64_t made = 0; made < count; ++made) {
    const auto length = static_cast<int32_t>(tokens.size());
    const Tensor logits =
        convert(model.cache_obstacle.empty() ? step(uncached, length - uncached.count())
                                             : recompute(tokens),
                DType::f32);
    const auto last =
        std::span<const float>(logits.as<float>(), logits.count()).last(model.vocabulary);
    tokens.push_back(sample_token(last, sampling, length));
    if (!on_token(tokens.back())) return false;
    uncached = make_ids({&tokens.back(), 1}, {1, 1});
  }
  return true;
}

}  // namespace tinyfuse
