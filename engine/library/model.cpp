// The public Model: loading everything at once, tokenizing and scoring.
#include <cstdio>
#include <system_error>

#include "engine/generate/score_text.h"
#include "engine/library/state.h"
#include "support/error.h"
#include "support/interruption.h"

namespace tinyfuse {
namespace {

Options options_of(const LoadOptions& given) {
  Options options{.weights = given.weights,
                  .tokenizer = given.tokenizer,
                  .revision = given.revision,
                  .dtype = given.dtype,
                  .max_batch = given.max_batch,
                  .max_context = given.max_context,
                  .note = given.note};
  with_error_context("device", [&] { set_device(options, given.device); });
  if (given.dtype && !is_float(*given.dtype)) fail("dtype must be f32, f16 or bf16");
  for (const auto& [name, value] :
       {std::pair("max_batch", given.max_batch), std::pair("max_context", given.max_context)}) {
    if (value && (*value < 1 || *value > INT32_MAX))
      fail("{} is {}, but must be from 1 to {}", name, *value, INT32_MAX);
  }
  if (!options.note) {
    options.note = [](const std::string& note) {
      std::fprintf(stderr, "tinyfuse: %s\n", note.c_str());
    };
  }
  return options;
}

}  // namespace

Tensor tensor_of(const TensorView& view) {
  return {view.dtype, view.shape, {std::shared_ptr<void>(), static_cast<std::byte*>(view.data)}};
}

const LanguageModel& Model::State::language_model() const {
  if (!is_language) {
    fail("{}: the graph is not a language model, which is {}", name,
         what_a_language_model_is(inputs, outputs));
  }
  return instance->language_model();
}

const Tokenizer& Model::State::tokenizer() const {
  language_model();
  if (!vocabulary.tokenizer) fail("{}: it takes only token ids: {}", name, why_no_tokenizer);
  return *vocabulary.tokenizer;
}

Bindings Model::State::sizes_of(const TensorViews& given) const {
  Tensors tensors;
  for (const auto& [input, view] : given) tensors[input] = tensor_of(view);
  return bind_sizes(inputs, requirements, tensors);
}

Score Model::State::score(std::string_view context, std::string_view continuation,
                          int64_t window) const {
  const Passage passage{"", std::string(context), std::string(continuation)};
  const std::vector<Scorable> runs = {
      make_scorable(passage, tokenizer(), vocabulary.special, language_model())};
  const std::vector<Window> windows = cut_windows(runs, window, default_stride(window));
  const std::lock_guard<std::mutex> lock(scoring);
  const auto callers = keep_context();
  const auto after_batch = [](std::string_view, int64_t, int64_t) { check_interruption(); };
  const Score score = score_windows({&instance, 1}, runs, windows, after_batch).front();
  check_logprob(score.logprob, language_model());
  return score;
}

Model::Model(std::shared_ptr<State> state) : state_(std::move(state)) {}

Model Internals::open(const Source& source, const Options& options, Workload workload,
                      const State* earlier) {
  const Graph& graph = source.graph();
  auto state = std::make_shared<State>();
  state->name = source.name;
  state->inputs = inputs_of(graph);
  state->requirements = graph.requirements;
  state->outputs = outputs_of(graph);

  const bool is_language = state->is_language = is_language_model(graph);
  if (earlier != nullptr) {
    state->vocabulary = earlier->vocabulary;
    state->why_no_tokenizer = earlier->why_no_tokenizer;
  } else if (is_language) {
    // A model whose tokenizer is missing, or of a kind that we lack, still serves token ids.
    try {
      state->vocabulary.tokenizer = load_tokenizer(source.origins);
    } catch (const Error& error) {
      if (source.origins.tokenizer) throw;
      state->why_no_tokenizer = error.what();
      options.note("the model takes only token ids: " + state->why_no_tokenizer);
    }
    state->vocabulary.special = find_special_tokens(source, state->vocabulary.tokenizer);
  }
  workload.score = is_language;
  state->instance = open_model(source, options, workload);
  if (is_language) note_if_uncached(*state->instance, options);
  if (const auto* gpu = dynamic_cast<const GpuInstance*>(state->instance.get()))
    state->on_gpu = gpu->loaded();
  return Model(std::move(state));
}

Model Model::load(const std::string& model, const LoadOptions& given) try {
  const Options options = options_of(given);
  Model loaded = Internals::open(resolve_source(model, options), options, {});
  const auto callers = loaded.state_->keep_context();
  if (loaded.state_->on_gpu) loaded.state_->on_gpu->load_every_program();
  return loaded;
} catch (const std::system_error& error) {
  fail("{}: {}", model, error.what());
}

std::string Model::device() const {
  return state_->on_gpu ? fmt::format("cuda:{}", state_->on_gpu->device().gpu().ordinal) : "cpu";
}

TensorViews Model::outputs_for(const TensorViews& inputs) const {
  const Bindings sizes = state_->sizes_of(inputs);
  TensorViews outputs;
  for (const auto& [name, type] : state_->outputs)
    outputs[name] = {nullptr, type.dtype, evaluate(type.shape, sizes)};
  return outputs;
}

int64_t Model::max_context() const { return state_->language_model().capacity; }

std::vector<int32_t> Model::tokenize(std::string_view text) const {
  return state_->tokenizer().encode(text);
}

std::string Model::detokenize(std::span<const int32_t> ids) const {
  return state_->tokenizer().decode(ids);
}

Score Model::score(std::string_view context, std::string_view continuation) const {
  return state_->score(context, continuation, max_context());
}

}  // namespace tinyfuse
