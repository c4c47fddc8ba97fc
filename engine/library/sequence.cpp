// The public Sequence: an instance of its own, and the checks on a request.
#include "engine/library/state.h"
#include "support/error.h"
#include "text/tokenizer/bpe.h"

namespace tinyfuse {

struct Sequence::State {
  std::shared_ptr<const Model::State> model;
  std::unique_ptr<Instance> instance;
  RecentWords words;
  bool is_generating = false;

  void require_idle() const {
    if (is_generating)
      fail("the sequence is generating, so its callback, or another thread, must use another");
  }
};

Sequence::Sequence(const Model& model) {
  model.state_->language_model();
  const auto callers = model.state_->keep_context();
  state_ = std::make_unique<State>(State{model.state_, model.state_->instance->another()});
}

Sequence::Sequence(Sequence&&) noexcept = default;
Sequence& Sequence::operator=(Sequence&&) noexcept = default;
Sequence::~Sequence() = default;

Completion Sequence::generate(std::string_view prompt, const GenerateOptions& options,
                              const PieceCallback& on_piece) {
  state_->require_idle();
  const Tokenizer& tokenizer = state_->model->tokenizer();
  const std::vector<int32_t> ids = with_error_context(
      "the prompt", [&] { return tokenizer.encode(prompt, true, &state_->words); });
  with_error_context("the prompt",
                     [&] { check_vocabulary(ids, state_->instance->language_model()); });
  return generate(ids, options, on_piece);
}

Completion Sequence::generate(std::span<const int32_t> prompt, const GenerateOptions& options,
                              const PieceCallback& on_piece) {
  state_->require_idle();
  const Model::State& model = *state_->model;
  const LanguageModel& language = state_->instance->language_model();
  check_options(options);
  if (!options.stop.empty()) model.tokenizer();
  with_error_context("the prompt", [&] { check_ids(prompt, language); });
  const std::vector<int32_t> ids =
      fit_prompt({prompt.begin(), prompt.end()}, options, model.vocabulary, language);
  if (std::ssize(ids) > language.capacity) {
    fail("the prompt has {} tokens, but the context holds {}. Shorten it, or set truncate_left.",
         ids.size(), language.capacity);
  }

  const auto callers = model.keep_context();
  const std::unique_ptr<State, void (*)(State*)> until_done(
      state_.get(), [](State* state) { state->is_generating = false; });
  state_->is_generating = true;
  return complete(*state_->instance, model.vocabulary, ids, options, on_piece);
}

void Sequence::clear() {
  state_->require_idle();
  state_->instance->reset();
}

}  // namespace tinyfuse
