// Implements the public Sequence, which has its own KV cache and handles one request at a time.
#include "engine/library/state.h"
#include "support/error.h"

namespace tinyfuse {

struct Sequence::State {
  std::shared_ptr<const Model::State> model;
  SequenceCache cache;
  bool is_generating = false;

  void require_idle() const {
    if (is_generating)
      fail("the sequence is generating, so its callback, or another thread, must use another");
  }

  Completion generate(const LoadedModel::Prompt& prompt, const GenerateOptions& options,
                      const PieceCallback& on_piece) {
    require_idle();
    const std::unique_ptr<State, void (*)(State*)> until_done(
        this, [](State* state) { state->is_generating = false; });
    is_generating = true;
    return model->generate(cache, prompt, options, on_piece);
  }
};

Sequence::Sequence(const Model& model)
    : state_(std::make_unique<State>(State{model.state_, model.state_->new_sequence()})) {}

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
  state_->cache.instance->reset();
}

}  // namespace tinyfuse
