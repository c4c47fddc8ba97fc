// What a public Model shares with its sequences and runners.
#pragma once

#include <mutex>

#include "engine/generate/completion.h"
#include "engine/run/open.h"
#include "tinyfuse/tinyfuse.h"

namespace tinyfuse {

struct Model::State {
  std::string name;  // for messages
  std::vector<Declared> inputs;
  std::vector<Requirement> requirements;
  std::vector<Declared> outputs;
  bool is_language = false;
  Vocabulary vocabulary;
  std::string why_no_tokenizer;
  std::shared_ptr<LoadedPlan> on_gpu;  // null on the CPU

  std::unique_ptr<Instance> instance;  // which others are made from, and which scores
  mutable std::mutex scoring;

  // These throw an Error if the model has none.
  const LanguageModel& language_model() const;
  const Tokenizer& tokenizer() const;

  // A text of more than `window` tokens is scored in windows of that many.
  Score score(std::string_view context, std::string_view continuation, int64_t window) const;

  Bindings sizes_of(const TensorViews& inputs) const;

  // Every public call that may reach the driver holds one.
  std::optional<CallersContext> keep_context() const {
    return on_gpu ? std::optional<CallersContext>(std::in_place) : std::nullopt;
  }
};

// For the Python package, which has every option of the command line and needs more of a model.
struct Internals {
  using State = Model::State;
  // A model that is loaded again keeps its `earlier` vocabulary, whatever the files hold by now.
  static Model open(const Source& source, const Options& options, Workload workload,
                    const State* earlier = nullptr);
  static const State& state_of(const Model& model) { return *model.state_; }
};

// It shares the caller's memory.
Tensor tensor_of(const TensorView& view);

}  // namespace tinyfuse
