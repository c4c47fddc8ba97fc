// Loads a model, and loads it again when a call needs a larger batch or context.
#include "engine/model/loaded_model.h"

#include "support/error.h"

namespace tinyfuse {
namespace {

// A model whose tokenizer is missing, or of a kind that we lack, still takes token ids.
Vocabulary load_vocabulary(const Source& source, const Options& options) {
  Vocabulary vocabulary;
  try {
    vocabulary.tokenizer = load_tokenizer(source.origins);
    const std::optional<Location> location = find_tokenizer(source.origins);
    const TokenizerFiles files = location ? find_tokenizer_files(*location) : TokenizerFiles();
    for (const char* name : kChatFiles) {
      if (files.contains(name)) vocabulary.chat_files[name] = read_file(files.at(name));
    }
  } catch (const Error& error) {
    if (source.origins.tokenizer) throw;
    vocabulary.why_no_tokenizer = error.what();
    options.note("the model takes only token ids: " + vocabulary.why_no_tokenizer);
  }
  vocabulary.special = find_special_tokens(source, vocabulary.tokenizer);
  return vocabulary;
}

}  // namespace

LoadedModel::LoadedModel(Source source, Options options, Workload workload,
                         std::optional<Vocabulary> vocabulary)
    : source_(std::move(source)),
      options_(std::move(options)),
      asked_(options_),
      inputs_(inputs_of(source_.graph())),
      outputs_(outputs_of(source_.graph())),
      is_language_(is_language_model(source_.graph())) {
  workload.score = workload.score && is_language_;
  if (is_language_ && (workload.generate || workload.score))
    vocabulary_ = vocabulary ? std::move(*vocabulary) : load_vocabulary(source_, options_);
  if (workload.on_each_device) {
    replicas_ = open_replicas(source_, options_, workload);
  } else {
    replicas_.push_back(open_model(source_, options_, workload));
  }
  if (is_language_ && workload.generate) note_if_uncached(*replicas_.front(), options_);
  const auto* gpu = dynamic_cast<const GpuInstance*>(replicas_.front().get());
  if (gpu == nullptr) return;
  on_gpu_ = gpu->loaded();
  callers_ = std::make_unique<StreamCallers>(on_gpu_);
  source_.origins.in_memory.clear();  // which their owner may now free
}

LoadedModel::LoadedModel(Source source, Options enlarged, Options asked,
                         std::optional<Vocabulary> vocabulary)
    : LoadedModel(std::move(source), std::move(enlarged),
                  Workload{.score = true, .compiles_ahead = false}, std::move(vocabulary)) {
  asked_ = std::move(asked);
  asked_context_ = limits_of(source_, asked_).capacity;
}

std::string LoadedModel::device() const {
  return on_gpu_ ? fmt::format("cuda:{}", on_gpu_->device().gpu().ordinal) : "cpu";
}

const LanguageModel& LoadedModel::language_model() const {
  if (!is_language_) {
    fail("{}: the graph is not a language model, which is {}", source_.name,
         what_a_language_model_is(inputs_, outputs_));
  }
  return replicas_.front()->language_model();
}

const Tokenizer& LoadedModel::tokenizer() const {
  language_model();
  if (!vocabulary_.tokenizer)
    fail("{}: it takes only token ids: {}", source_.name, vocabulary_.why_no_tokenizer);
  return *vocabulary_.tokenizer;
}

// Capacity only grows, in steps. A limit that the user set stays, and the call says what it lacks.
Options LoadedModel::grown_for(int64_t batch, int64_t tokens) const {
  const LanguageModel& held = language_model();
  return with_context_for(with_batch_up_to(asked_, source_, std::max(batch, held.max_batch)),
                          source_, std::max(tokens, held.capacity));
}

std::unique_ptr<LoadedModel> LoadedModel::with_capacity(int64_t batch, int64_t tokens) const {
  const LanguageModel& held = language_model();
  if (batch <= held.max_batch && tokens <= held.capacity) return nullptr;
  const Options larger = grown_for(batch, tokens);
  const LanguageModel most = limits_of(source_, larger);
  if (batch > most.max_batch || tokens > most.capacity) return nullptr;
  return std::make_unique<LoadedModel>(source_, larger, asked_, vocabulary_);
}

std::unique_ptr<LoadedModel> LoadedModel::with_capacity_to_generate(
    const Prompt& prompt, const GenerateOptions& options) const {
  const int64_t capacity = language_model().capacity;
  if (source_.plan || asked_.max_context) return nullptr;
  const auto* ids = std::get_if<std::vector<int32_t>>(&prompt);
  const int64_t length = std::ssize(ids ? *ids : tokenizer().encode(std::get<std::string>(prompt)));
  BatchNeeds needs{.tokens = capacity};
  needs.add(source_, std::max<int64_t>(length, 1), options);
  if (needs.tokens == capacity) return nullptr;
  return with_capacity(1, limits_of(source_, grown_for(1, needs.tokens)).capacity);
}

}  // namespace tinyfuse
