// Loads a model onto its devices, each of which has one scheduler.
#include "engine/model/loaded_model.h"

#include <unistd.h>

#include "support/error.h"

namespace tinyfuse {
namespace {

// A model whose tokenizer is missing, or of a kind that we lack, still takes token ids.
Vocabulary load_vocabulary(const Source& source, const Options& options) {
  Vocabulary vocabulary;
  try {
    vocabulary.tokenizer = load_tokenizer(source.origins);
    vocabulary.chat_files = read_chat_files(source.origins);
  } catch (const Error& error) {
    if (source.origins.tokenizer) throw;
    vocabulary.why_no_tokenizer = error.what();
    if (!source.loaded.task)
      options.note("the model takes only token ids: " + vocabulary.why_no_tokenizer);
  }
  if (!source.loaded.task) vocabulary.special = find_special_tokens(source, vocabulary.tokenizer);
  return vocabulary;
}

}  // namespace

LoadedModel::LoadedModel(Source source, Options options, Workload workload,
                         std::optional<Vocabulary> vocabulary, std::optional<int64_t> open_batch)
    : source_(std::move(source)),
      asked_(std::move(options)),
      options_(open_batch ? with_open_limits(asked_, source_, *open_batch) : asked_),
      workload_(std::move(workload)),
      inputs_(inputs_of(source_.graph())),
      outputs_(outputs_of(source_.graph())),
      is_language_(is_language_model(source_.graph())) {
  workload_.score = workload_.score && is_language_;
  workload_.encode = workload_.encode && source_.loaded.task && !is_language_;
  if (workload_.encode || (is_language_ && (workload_.generate || workload_.score)))
    vocabulary_ = vocabulary ? std::move(*vocabulary) : load_vocabulary(source_, options_);
  first_ = open_model(source_, options_, workload_);
  if (workload_.score) window_ = limits_of(source_, asked_).capacity;
  if (is_language_ && workload_.generate) note_if_uncached(*first_, options_);
  const auto* gpu = dynamic_cast<const GpuInstance*>(first_.get());
  if (gpu != nullptr) on_gpu_ = gpu->loaded();
  if (workload_.encode) {
    const auto callers = keep_context();
    std::vector<std::unique_ptr<Instance>> replicas = open_replicas(source_, options_, workload_);
    replicas.insert(replicas.begin(), first_->another());
    encoder_ = std::make_unique<TaskRunner>(source_, options_, vocabulary_.tokenizer,
                                            vocabulary_.why_no_tokenizer, std::move(replicas));
  }
  if (gpu == nullptr) return;
  CallNames names;
  for (const Declared& input : inputs_) names.inputs.push_back(input.name);
  for (const Declared& output : outputs_) names.outputs.push_back(output.name);
  callers_ = std::make_unique<StreamCallers>(on_gpu_, std::move(names));
  source_.origins.in_memory.clear();  // which their owner may now free
}

std::string LoadedModel::device() const {
  return on_gpu_ ? fmt::format("cuda:{}", on_gpu_->device().gpu().ordinal) : "cpu";
}

const LanguageModel& LoadedModel::language_model() const {
  if (!is_language_) {
    fail("{}: the graph is not a language model, which is {}", source_.name,
         what_a_language_model_is(inputs_, outputs_));
  }
  return first_->language_model();
}

const Tokenizer& LoadedModel::tokenizer() const {
  if (!encoder_) language_model();
  if (!vocabulary_.tokenizer)
    fail("{}: it takes only token ids: {}", source_.name, vocabulary_.why_no_tokenizer);
  return *vocabulary_.tokenizer;
}

std::vector<SharedScheduler*> LoadedModel::schedulers(bool all) {
  language_model();
  std::unique_lock<std::mutex> lock(schedulers_mutex_);
  // The child of a fork has none of the threads that were using the parent's.
  if (schedulers_process_ != getpid()) {
    auto own = std::make_unique<SharedScheduler>(first_->another(), options_.cache_memory);
    for (std::unique_ptr<SharedScheduler>& parents : schedulers_) std::ignore = parents.release();
    schedulers_.clear();
    schedulers_.push_back(std::move(own));
    schedulers_process_ = getpid();
  }
  if (!all || !options_.replicas) return {schedulers_.front().get()};
  lock.unlock();
  const std::scoped_lock opening(replicas_mutex_);
  std::vector<std::unique_ptr<Instance>> others;
  if (!has_replicas_) others = open_replicas(source_, options_, workload_);
  has_replicas_ = true;
  lock.lock();
  for (std::unique_ptr<Instance>& other : others)
    schedulers_.push_back(
        std::make_unique<SharedScheduler>(std::move(other), options_.cache_memory));
  std::vector<SharedScheduler*> each(schedulers_.size());
  std::ranges::transform(schedulers_, each.begin(), [](const auto& held) { return held.get(); });
  return each;
}

}  // namespace tinyfuse
