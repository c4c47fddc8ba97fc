// Implements what CPU and GPU instances share: call checks, and steps that the host samples for.
#include "engine/run/instance.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "support/error.h"

namespace tinyfuse {
namespace {

Token choose_token(std::span<const float> logits, std::span<const int32_t> text,
                   const Sampling& sampling) {
  const int32_t token = sample_token(
      penalise(logits, mark_seen(text, std::ssize(logits)), sampling.repetition_penalty), sampling,
      static_cast<int32_t>(text.size()));
  return {token, log_probability(logits, token)};
}

std::vector<Token> as_tokens(const Tensor& ids, const Tensor& logprobs) {
  const Tensor wide = convert(ids, DType::i32);
  std::vector<Token> tokens(ids.count());
  for (size_t i = 0; i < tokens.size(); ++i)
    tokens[i] = {wide.as<int32_t>()[i], logprobs.as<float>()[i]};
  return tokens;
}

}  // namespace

std::vector<int64_t> usual_chained_rows(const LanguageModel& model) {
  if (model.max_batch == 1 || !model.has_cache()) return {};
  if (model.max_batch <= kGuessingBatch / 2) return {model.max_batch};
  return {kGuessingBatch / 2, std::min(model.max_batch, kGuessingBatch)};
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

Tensor Instance::encode(const TextCall& /*call*/, bool /*is_alone*/) {
  internal_error("this kind of instance runs no task");
}

const LanguageModel& Instance::language_model() const {
  if (!language_model_) fail("the graph is not a language model");
  return *language_model_;
}

Tensors Instance::compute(const Step& step) {
  const LanguageModel& model = language_model();
  const int64_t kept = sizes_of(step.rows).at(step::kScored);
  Tensors outputs;
  if (step.role == Role::score) {
    outputs = {{step::kLogprob, Tensor::zeros(DType::f32, {kept})},
               {step::kGreedy, Tensor::zeros(DType::boolean, {kept})},
               {step::kBest, Tensor::zeros(DType::i32, {kept})},
               {step::kBestLogprob, Tensor::zeros(DType::f32, {kept})}};
  } else {
    outputs[step::kLogits] = Tensor::zeros(DType::f32, {kept, model.vocabulary});
  }
  int64_t done = 0;
  for (const StepRow& row : step.rows) {
    const Tensor ids = make_ids(row.text, {1, std::ssize(row.text)});
    Tensors inputs = {{model.input, convert_ids(ids, inputs_.front().type.dtype)}};
    Bindings sizes = bind_sizes(inputs_, requirements_, inputs);
    if (step.role == Role::score) {
      inputs[step::kTargets] = make_ids(row.targets, {row.kept()});
      sizes[step::kScored] = row.kept();
    }
    const Tensors given = forward(samples(step.role) ? Role::forward : Role::score, inputs, sizes);
    for (const auto& [name, all] : outputs) {
      const Tensor own = convert(given.at(name), all.dtype);
      const size_t each = all.bytes() / kept;
      std::memcpy(all.data.get() + done * each, own.data.get() + own.bytes() - row.kept() * each,
                  row.kept() * each);
    }
    done += row.kept();
  }
  return outputs;
}

void Instance::begin_step(const Step& step) {
  const Tensors outputs = compute(step);
  tokens_.clear();
  if (step.role == Role::score) {
    tokens_ = as_tokens(outputs.at(step::kGreedy), outputs.at(step::kLogprob));
    best_ = as_tokens(outputs.at(step::kBest), outputs.at(step::kBestLogprob));
    return;
  }
  const int64_t vocabulary = language_model().vocabulary;
  logits_ = outputs.at(step::kLogits);
  logits_.shape = {std::ssize(step.rows), vocabulary};
  for (const StepRow& row : step.rows) {
    const std::span<const float> own(logits_.as<float>() + tokens_.size() * vocabulary, vocabulary);
    tokens_.push_back(choose_token(own, row.text, row.sampling));
  }
}

std::vector<Token> Instance::next_tokens(bool /*goes_on*/) { return std::exchange(tokens_, {}); }

}  // namespace tinyfuse
