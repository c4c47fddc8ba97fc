// Declares the loaded model behind the command line, the C++ library and Python. It is thread-safe.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <mutex>

#include "engine/encode/task_runner.h"
#include "engine/generate/jobs.h"
#include "engine/generate/score.h"
#include "engine/load/build.h"
#include "engine/run/open.h"
#include "runtime/stream_callers.h"
#include "text/tokenizer/bpe.h"

namespace tinyfuse {

// The types of a call's tensors, once they are checked. Each list is in the graph's order.
struct CheckedCall {
  Bindings sizes;
  std::vector<Tensor> inputs;  // with no data
  std::vector<Tensor> outputs;
};

// What one sequence keeps between its requests: pages of the KV cache, and tokenized words.
struct SequenceCache {
  int64_t number = 0;  // as Request::sequence
  RecentWords words;
};

// Checks a job, and cuts its prompt if its options allow. Throws an Error that names the cause.
void fit_job(Job& job, const Vocabulary& vocabulary, const LanguageModel& limits,
             const Source& source);

class LoadedModel {
 public:
  // A language model that is to generate or score loads its vocabulary, unless one is given. With
  // `open_batch`, it gets the limits of with_open_limits, so that no call outgrows it.
  LoadedModel(Source source, Options options, Workload workload,
              std::optional<Vocabulary> vocabulary = std::nullopt,
              std::optional<int64_t> open_batch = std::nullopt);

  const Source& source() const { return source_; }
  const Options& options() const { return asked_; }
  const std::vector<Declared>& inputs() const { return inputs_; }
  const std::vector<Declared>& outputs() const { return outputs_; }
  const std::shared_ptr<LoadedPlan>& on_gpu() const { return on_gpu_; }  // null on the CPU
  std::string device() const;                                            // "cpu" or "cuda:N"
  const Vocabulary& vocabulary() const { return vocabulary_; }
  // These throw an Error if the model has none.
  const LanguageModel& language_model() const;
  const Tokenizer& tokenizer() const;

  // A call that may reach the driver holds one, so as to leave the caller's CUDA context current.
  std::optional<CallersContext> keep_context() const {
    return on_gpu_ ? std::optional<CallersContext>(std::in_place) : std::nullopt;
  }

  CheckedCall check(const Tensors& inputs) const;
  Tensors run(const Tensors& inputs);
  // `addresses` has the inputs' and then the outputs'.
  void run_on_host(const CheckedCall& call, const std::vector<uintptr_t>& addresses);
  void run_on_gpu(const CheckedCall& call, const std::vector<uintptr_t>& addresses,
                  uintptr_t stream);

  using Prompt = std::variant<std::string, std::vector<int32_t>>;
  SequenceCache new_sequence();
  void forget(const SequenceCache& sequence, bool erases);  // as KvCache does
  // Checks a request, and tokenizes its prompt, for a caller who hands it to a scheduler.
  Generation prepare(const Prompt& prompt, const FullOptions& options, PieceCallback on_piece,
                     RecentWords* words = nullptr) const;
  FullCompletion generate(SequenceCache& sequence, const Prompt& prompt, const FullOptions& options,
                          const PieceCallback& on_piece);
  // With a sequence that no other thread is using.
  FullCompletion generate(const Prompt& prompt, const FullOptions& options,
                          const PieceCallback& on_piece);

  using ListItem = std::pair<Prompt, FullOptions>;
  using Outcome = std::variant<FullCompletion, std::string>;  // or why the prompt is bad
  using ListCallback = std::function<bool(int64_t index, const Piece&)>;  // false ends that prompt
  // One for each item. If one is bad and `is_strict`, none is run. `goes_on` is asked now and then.
  std::vector<Outcome> generate_many(std::vector<ListItem> items, std::optional<int64_t> batch,
                                     bool is_strict, const ListCallback& on_piece,
                                     const std::function<bool()>& goes_on);
  // As the function of that name, on every replica.
  void run_jobs(int64_t batch, const JobSource& source, const JobSink& sink);

  // As score_windows, on every replica.
  std::vector<Score> score(std::span<const Scorable> runs, std::span<const Window> windows,
                           const Progress& progress);
  // Each is a context and a continuation, both texts or both ids, or else a text with no context.
  // Its windows are those of the `score` command.
  using ScoreItem = std::pair<std::optional<Prompt>, Prompt>;
  std::vector<Score> score(std::span<const ScoreItem> items);

  // Throws an Error unless the model serves that command: embed, classify or rerank.
  TaskRunner& encoder(std::string_view command) const;
  // These throw an Error for the first bad text, unless they are given a place for all of those.
  using TextErrors = std::map<int64_t, std::string>;
  void embed(const TextRequest& request, std::span<float> rows, TextErrors* errors = nullptr) const;
  std::vector<Classification> classify(const TextRequest& request,
                                       TextErrors* errors = nullptr) const;
  std::vector<float> relevance(const TextRequest& pairs, TextErrors* errors = nullptr) const;
  std::vector<RankedText> rerank(std::string_view query, std::span<const std::string> texts) const;

  // The first device's scheduler, or with `all` each device's, which loads the others if need be.
  std::vector<SharedScheduler*> schedulers(bool all);

 private:
  Scorable scorable_of(const ScoreItem& item) const;
  void settle(TextReport report, TextErrors* errors) const;

  Source source_;
  Options asked_;    // by the user
  Options options_;  // with any open limits
  Workload workload_;
  std::vector<Declared> inputs_;
  std::vector<Declared> outputs_;
  bool is_language_;
  int64_t window_ = 0;  // of tokens, in which long texts are scored
  Vocabulary vocabulary_;
  std::unique_ptr<Instance> first_;  // which every other on its device is made from
  std::shared_ptr<LoadedPlan> on_gpu_;
  std::unique_ptr<StreamCallers> callers_;
  std::unique_ptr<TaskRunner> encoder_;
  mutable std::mutex commands_mutex_;
  mutable std::set<std::string, std::less<>> commands_;  // that it is known to serve
  Pool<std::unique_ptr<Instance>> instances_;
  Pool<SequenceCache> sequences_;
  std::atomic<int64_t> last_sequence_ = 0;
  std::mutex schedulers_mutex_;
  std::vector<std::unique_ptr<SharedScheduler>> schedulers_;
  pid_t schedulers_process_ = 0;
  std::mutex replicas_mutex_;
  bool has_replicas_ = false;
};

}  // namespace tinyfuse
