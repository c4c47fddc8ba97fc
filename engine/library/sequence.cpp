// Implements the public Sequence, which keeps its pages of the KV cache and handles one request at
// a time.
#include "engine/library/state.h"
#include "support/error.h"

namespace tinyfuse {

struct Sequence::State {
  explicit State(std::shared_ptr<Model::State> of)
      : model(std::move(of)), cache(model->new_sequence()) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    try {
      if (has_generated) model->forget(cache, false);
    } catch (...) {  // the pool takes the pages back when it needs them
    }
  }

  std::shared_ptr<Model::State> model;
  SequenceCache cache;
  bool is_generating = false;
  bool has_generated = false;

  void require_idle() const {
    if (is_generating)
      fail("the sequence is generating, so its callback, or another thread, must use another");
  }

  Completion generate(const LoadedModel::Prompt& prompt, const GenerateOptions& options,
                      const PieceCallback& on_piece) {
    require_idle();
    const std::unique_ptr<State, void (*)(State*)> until_done(
        this, [](State* state) { state->is_generating = false; });
    is_generating = has_generated = true;
    return model->generate(cache, prompt, options, on_piece);
  }
};

Sequence::Sequence(const Model& model) : state_(std::make_unique<State>(model.state_)) {}

Sequence::Sequence(Sequence&&) noexcept = default;
Sequence& Sequence::operator=(Sequence&&) noexcept = default;
Sequence::~Sequence() = default;

Completion Sequence::generate(std::string_view prompt, const GenerateOptions& options,
                              const PieceCallback& on_piece) {
  return state_->generate(std::string(prompt), options, on_piece);
}

Completion Sequence::generate(std::span<const int32_t> prompt, const GenerateOptions& options,
                              const PieceCallback& on_piece) {
  return state_->generate(std::vector(prompt.begin(), prompt.end()), options, on_piece);
}

void Sequence::clear() {
  state_->require_idle();
  state_->model->forget(state_->cache, true);
}

}  // namespace tinyfuse
