// A loaded model as the Python package needs it. Nothing here touches Python, so it runs without
// the GIL, and any number of threads may use one model at once.
#pragma once

#include <mutex>

#include "engine/generate/replica_pool.h"
#include "engine/library/state.h"
#include "engine/load/build.h"
#include "runtime/stream_callers.h"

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

class OpenModel {
 public:
  // With `first_call`, its kernels compile while the weights load. All others compile when needed.
  OpenModel(Source source, Options options, const std::optional<Tensors>& first_call,
            const Internals::State* earlier = nullptr);
  // `roomy` is what the user `asked`, with room added.
  OpenModel(Source source, Options enlarged, Options asked,
            const Internals::State* earlier = nullptr);

  const Source& source() const { return source_; }
  const Options& options() const { return options_; }
  const Model& model() const { return model_; }
  const Internals::State& state() const { return Internals::state_of(model_); }

  // The language model loaded again so that it takes such ids. Null if it takes them already, or
  // never will.
  std::unique_ptr<OpenModel> with_capacity(int64_t batch, int64_t tokens) const;

  CheckedCall check(const Tensors& inputs) const;
  // `addresses` has the inputs' and then the outputs'.
  void run_on_host(const CheckedCall& call, const std::vector<uintptr_t>& addresses);
  void run_on_gpu(const CheckedCall& call, const std::vector<uintptr_t>& addresses,
                  uintptr_t stream);

  using Prompt = std::variant<std::string, std::vector<int32_t>>;
  // As with_capacity, for the prompt and its new tokens, or as many of those as the model can hold.
  std::unique_ptr<OpenModel> with_room_to_generate(const Prompt& prompt,
                                                   const GenerateOptions& options) const;
  Completion generate(const Prompt& prompt, const GenerateOptions& options,
                      const PieceCallback& on_piece);

  // Its windows are those of the context that was asked for, whatever room was added since.
  Score score(std::string_view context, std::string_view continuation) const;

  using Request = std::pair<Prompt, GenerateOptions>;
  using Outcome = std::variant<Completion, std::string>;  // or why the prompt is bad
  // One for each request. If one is bad and `is_strict`, none is run. `goes_on` is asked now and
  // then. Calls take turns.
  std::vector<Outcome> generate_many(std::vector<Request> requests, std::optional<int64_t> batch,
                                     bool is_strict, const std::function<bool()>& goes_on);

 private:
  Options grown_for(int64_t batch, int64_t tokens) const;

  Source source_;
  Options options_;
  Options asked_;  // by the user, before any room was added
  Model model_;
  std::optional<int64_t> asked_context_;  // if room was added
  std::unique_ptr<StreamCallers> callers_;
  Pool<std::unique_ptr<Instance>> instances_;
  Pool<Sequence> sequences_;
  std::mutex batching_;
  std::optional<ReplicaPool> replica_pool_;  // once a list is given
};

}  // namespace tinyfuse
