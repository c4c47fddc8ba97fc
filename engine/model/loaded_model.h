// Declares the loaded model behind the command line, the C++ library and Python. It is thread-safe.
#pragma once

#include <mutex>

#include "engine/generate/replica_pool.h"
#include "engine/generate/score.h"
#include "engine/load/build.h"
#include "runtime/stream_callers.h"
#include "text/tokenizer/bpe.h"

namespace tinyfuse {

// Lends each thread an object of its own, and makes another only when all are in use.
template <class Item>
class Pool {
 public:
  template <class Make, class Use>
  auto lend(Make make, Use use) {
    std::unique_lock<std::mutex> lock(mutex_);
    std::optional<Item> item;
    if (!idle_.empty()) {
      item.emplace(std::move(idle_.back()));
      idle_.pop_back();
    }
    lock.unlock();
    if (!item) item.emplace(make());
    auto result = use(*item);
    lock.lock();
    idle_.push_back(std::move(*item));
    return result;
  }

 private:
  std::mutex mutex_;
  std::vector<Item> idle_;
};

// The types of a call's tensors, once they are checked. Each list is in the graph's order.
struct CheckedCall {
  Bindings sizes;
  std::vector<Tensor> inputs;  // with no data
  std::vector<Tensor> outputs;
};

// What one sequence keeps between its requests: its KV cache, and the words that it has tokenized.
struct SequenceCache {
  std::unique_ptr<Instance> instance;
  RecentWords words;
};

class LoadedModel {
 public:
  // A language model that is to generate or score loads its vocabulary, unless one is given.
  LoadedModel(Source source, Options options, Workload workload,
              std::optional<Vocabulary> vocabulary = std::nullopt);
  // `enlarged` is what the user `asked`, with a larger batch or context. Nothing compiles ahead.
  LoadedModel(Source source, Options enlarged, Options asked, std::optional<Vocabulary> vocabulary);

  const Source& source() const { return source_; }
  const Options& options() const { return options_; }
  const std::vector<Declared>& inputs() const { return inputs_; }
  const std::vector<Declared>& outputs() const { return outputs_; }
  const std::shared_ptr<LoadedPlan>& on_gpu() const { return on_gpu_; }  // null on the CPU
  std::string device() const;                                            // "cpu" or "cuda:N"
  const Files& chat_files() const { return vocabulary_.chat_files; }     // as they were at load
  // These throw an Error if the model has none.
  const LanguageModel& language_model() const;
  const Tokenizer& tokenizer() const;

  // A call that may reach the driver holds one, so as to leave the caller's CUDA context current.
  std::optional<CallersContext> keep_context() const {
    return on_gpu_ ? std::optional<CallersContext>(std::in_place) : std::nullopt;
  }

  using Prompt = std::variant<std::string, std::vector<int32_t>>;
  // Reloads the language model with capacity for such ids. Null if it has that, or never can.
  std::unique_ptr<LoadedModel> with_capacity(int64_t batch, int64_t tokens) const;
  // The same for a prompt and its new tokens, or as many of those as the model can hold.
  std::unique_ptr<LoadedModel> with_capacity_to_generate(const Prompt& prompt,
                                                         const GenerateOptions& options) const;

  CheckedCall check(const Tensors& inputs) const;
  Tensors run(const Tensors& inputs);
  // `addresses` has the inputs' and then the outputs'.
  void run_on_host(const CheckedCall& call, const std::vector<uintptr_t>& addresses);
  void run_on_gpu(const CheckedCall& call, const std::vector<uintptr_t>& addresses,
                  uintptr_t stream);

  SequenceCache new_sequence() const;
  Completion generate(SequenceCache& sequence, const Prompt& prompt, const GenerateOptions& options,
                      const PieceCallback& on_piece) const;
  // With a sequence that no other thread is using.
  Completion generate(const Prompt& prompt, const GenerateOptions& options,
                      const PieceCallback& on_piece);

  using Request = std::pair<Prompt, GenerateOptions>;
  using Outcome = std::variant<Completion, std::string>;  // or why the prompt is bad
  // One for each request. If one is bad and `is_strict`, none is run. `goes_on` is asked now and
  // then. Calls take turns.
  std::vector<Outcome> generate_many(std::vector<Request> requests, std::optional<int64_t> batch,
                                     bool is_strict, const std::function<bool()>& goes_on);

  // As score_windows. Calls take turns.
  std::vector<Score> score(std::span<const Scorable> runs, std::span<const Window> windows,
                           const Progress& progress);
  // Its windows are those of the context that was asked for, however that has grown since.
  Score score(std::string_view context, std::string_view continuation);

 private:
  Options grown_for(int64_t batch, int64_t tokens) const;

  Source source_;
  Options options_;
  Options asked_;                         // by the user, before any capacity was added
  std::optional<int64_t> asked_context_;  // if some was
  std::vector<Declared> inputs_;
  std::vector<Declared> outputs_;
  bool is_language_;
  Vocabulary vocabulary_;
  Replicas replicas_;  // which score. Every other instance is made from the first.
  std::shared_ptr<LoadedPlan> on_gpu_;
  std::unique_ptr<StreamCallers> callers_;
  Pool<std::unique_ptr<Instance>> instances_;
  Pool<SequenceCache> sequences_;
  std::mutex scoring_;
  std::mutex batching_;
  std::optional<ReplicaPool> replica_pool_;  // once a list is given
};

}  // namespace tinyfuse
