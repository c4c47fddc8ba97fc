// Implements the public Model, which loads everything at once, tokenizes and scores.
#include <cstdio>
#include <system_error>

#include "engine/library/state.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

constexpr int64_t kSequencesInAStep = 32;  // unless max_batch says otherwise

Options options_of(const LoadOptions& given) {
  Options options{.weights = given.weights,
                  .tokenizer = given.tokenizer,
                  .revision = given.revision,
                  .adapter = given.adapter,
                  .dtype = given.dtype,
                  .max_batch = given.max_batch,
                  .max_context = given.max_context,
                  .cache_memory = given.cache_memory,
                  .note = given.note};
  with_error_context("device", [&] { set_device(options, given.device); });
  if (given.dtype && !is_float(*given.dtype)) fail("dtype must be f32, f16 or bf16");
  for (const auto& [name, value] :
       {std::pair("max_batch", given.max_batch), std::pair("max_context", given.max_context)}) {
    if (value && (*value < 1 || *value > INT32_MAX))
      fail("{} is {}, but must be from 1 to {}", name, *value, INT32_MAX);
  }
  if (given.cache_memory && *given.cache_memory < 1)
    fail("cache_memory is {}, but must be 1 or more", *given.cache_memory);
  if (!options.note) {
    options.note = [](const std::string& note) {
      std::fprintf(stderr, "tinyfuse: %s\n", note.c_str());
    };
  }
  return options;
}

std::vector<TextItem> items_of(const std::vector<std::string>& texts) {
  std::vector<TextItem> items;
  items.reserve(texts.size());
  for (const std::string& text : texts) items.push_back({text});
  return items;
}

}  // namespace

Tensors tensors_of(const TensorViews& views) {
  Tensors tensors;
  for (const auto& [name, view] : views) {
    tensors[name] = {
        view.dtype, view.shape, {std::shared_ptr<void>(), static_cast<std::byte*>(view.data)}};
  }
  return tensors;
}

Model::Model(std::shared_ptr<State> state) : state_(std::move(state)) {}

Model Model::load(const std::string& model, const LoadOptions& given) try {
  const Options options = options_of(given);
  auto state = std::make_shared<State>(resolve_source(model, options), options,
                                       Workload{.score = true, .encode = true}, std::nullopt,
                                       kSequencesInAStep);
  const auto callers = state->keep_context();
  if (state->on_gpu()) state->on_gpu()->load_every_program();
  return Model(std::move(state));
} catch (const std::system_error& error) {
  fail("{}: {}", model, error.what());
}

std::string Model::device() const { return state_->device(); }

TensorViews Model::outputs_for(const TensorViews& inputs) const {
  const CheckedCall call = state_->check(tensors_of(inputs));
  TensorViews outputs;
  for (size_t i = 0; i < call.outputs.size(); ++i)
    outputs[state_->outputs()[i].name] = {nullptr, call.outputs[i].dtype, call.outputs[i].shape};
  return outputs;
}

std::vector<std::vector<float>> Model::embed(const std::vector<std::string>& texts) const {
  const int64_t width = state_->encoder("embed").settings().width;
  std::vector<float> values(texts.size() * width);
  state_->embed({items_of(texts), texts.size() == 1}, values);
  std::vector<std::vector<float>> rows;
  for (auto row = values.begin(); row != values.end(); row += width)
    rows.emplace_back(row, row + width);
  return rows;
}

std::vector<Classification> Model::classify(const std::vector<std::string>& texts) const {
  return state_->classify({items_of(texts), texts.size() == 1});
}

std::vector<std::string> Model::labels() const {
  return state_->encoder("classify").settings().labels;
}

std::vector<RankedText> Model::rerank(std::string_view query,
                                      const std::vector<std::string>& texts) const {
  return state_->rerank(query, texts);
}

int64_t Model::max_context() const { return state_->language_model().capacity; }

std::vector<int32_t> Model::tokenize(std::string_view text) const {
  return state_->tokenizer().encode(text);
}

std::string Model::detokenize(std::span<const int32_t> ids) const {
  return state_->tokenizer().decode(ids);
}

Score Model::score(std::string_view context, std::string_view continuation) const {
  const LoadedModel::ScoreItem item(std::string{context}, std::string{continuation});
  return state_->score({&item, 1}).front();
}

}  // namespace tinyfuse
