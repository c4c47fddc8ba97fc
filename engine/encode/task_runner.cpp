// Works through texts a chunk at a time: while one chunk runs, the next is tokenized. A chunk is
// sorted by length, since pooling and the CPU's attention still walk as far as a batch's longest
// text.
#include "engine/encode/task_runner.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <future>
#include <mutex>

#include "engine/load/build.h"
#include "engine/run/gpu_instance.h"
#include "passes/lm/language_model.h"
#include "support/error.h"
#include "support/interruption.h"
#include "support/phrases.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace {

constexpr size_t kTextsInAChunk = 8192;
// While the GPU runs one thread's batch, the others read their results and pack their next.
constexpr size_t kThreadsForAGpu = 3;
// A batch on a GPU takes this many steps' worth of tokens, since no request waits behind it.
constexpr int64_t kStepsInABatch = 4;

bool is_gpu(const Instance& instance) {
  return dynamic_cast<const GpuInstance*>(&instance) != nullptr;
}

}  // namespace

struct TaskRunner::Tokenized {
  int64_t index = 0;
  Encoding encoding;
  std::string error;
};

// Hands a request's batches to the threads that run them. None waits for a chunk's last batch.
class TaskRunner::Job {
 public:
  struct Batch {
    std::shared_ptr<std::vector<Tokenized>> chunk;
    std::span<Tokenized> texts;
  };

  Job(const TaskRunner& runner, const TextRequest& request, const Sink& sink)
      : request(request), sink(sink), runner_(runner) {}

  std::optional<Batch> take() {
    const std::scoped_lock lock(mutex_);
    while (waiting_.empty() && first_ < request.items.size() && !has_failed) open_chunk();
    if (waiting_.empty() || has_failed) return std::nullopt;
    const std::span<Tokenized> texts = waiting_.back();
    waiting_.pop_back();
    return Batch{chunk_, texts};
  }

  void report_on(std::span<Tokenized> texts) {
    const std::scoped_lock lock(report_mutex_);
    for (Tokenized& text : texts) {
      report.tokens += std::ssize(text.encoding.ids);
      report.truncated += text.encoding.truncated ? 1 : 0;
      if (!text.error.empty()) report.errors[text.index] = std::move(text.error);
    }
  }

  const TextRequest& request;
  const Sink& sink;
  TextReport report;
  std::atomic<int64_t> done = 0;
  std::atomic<bool> has_failed = false;

 private:
  std::vector<Tokenized> tokenize_from(size_t first) const {
    const size_t count = std::min(kTextsInAChunk, request.items.size() - first);
    return runner_.tokenize(request.items.subspan(first, count), static_cast<int64_t>(first),
                            request.keeps_empty_pairs);
  }

  void open_chunk() {
    chunk_ = std::make_shared<std::vector<Tokenized>>(next_.valid() ? next_.get()
                                                                    : tokenize_from(first_));
    first_ += kTextsInAChunk;
    if (first_ < request.items.size())
      next_ = std::async(std::launch::async, &Job::tokenize_from, this, first_);
    const auto failed = std::ranges::partition_point(
        *chunk_, [](const Tokenized& text) { return text.error.empty(); });
    report_on({failed, chunk_->end()});
    waiting_ = runner_.cut_batches({chunk_->begin(), failed});
  }

  const TaskRunner& runner_;
  std::mutex mutex_;
  std::mutex report_mutex_;
  size_t first_ = 0;  // of the next chunk's items
  std::shared_ptr<std::vector<Tokenized>> chunk_;
  // The shortest texts are last, and go first. They have the most results, which the host then
  // reads while the GPU still has work.
  std::vector<std::span<Tokenized>> waiting_;
  std::future<std::vector<Tokenized>> next_;
};

TaskRunner::TaskRunner(const Source& source, const Options& options,
                       std::optional<Tokenizer> tokenizer, std::string why_no_tokenizer,
                       std::vector<std::unique_ptr<Instance>> replicas)
    : settings_(text_settings_of(source)),
      tokenizer_(std::move(tokenizer)),
      why_no_tokenizer_(std::move(why_no_tokenizer)),
      bounds_(id_bounds(source.graph())),
      replicas_(std::move(replicas)) {
  if (tokenizer_ && settings_.lowers_case) tokenizer_ = tokenizer_->lower_casing();
  const CompileOptions chosen = compile_options(source, options, std::nullopt);
  max_tokens_ = text_capacity(source.graph(), chosen.max_context);
  std::optional<int64_t> trained = settings_.max_tokens;
  if (!trained && tokenizer_) trained = tokenizer_->max_length();
  if (trained && !chosen.max_context) max_tokens_ = std::min(max_tokens_, *trained);
  nan_causes_ = usual_nan_cause(is_gpu(*replicas_[0]) &&
                                chosen.dtype.value_or(chosen.task_dtype) == DType::f16);
}

std::vector<std::pair<int32_t, int32_t>> TaskRunner::places_of_tokens(
    const std::string& text) const {
  return tokenizer_.value().offsets(text, max_tokens_);
}

void TaskRunner::check(const TextItem& item) const {
  const auto* text = std::get_if<std::string>(&item.text);
  if (text == nullptr) return;
  if (!tokenizer_) fail("the model takes only token ids: {}", why_no_tokenizer_);
  if (settings_.task == Task::classify_tokens && item.pair)
    fail("tokens are classified in one text, and not in a pair.");
  require_utf8(*text);
  if (item.pair) require_utf8(*item.pair);
}

void TaskRunner::check(const Encoding& encoding) const {
  if (encoding.ids.empty()) fail("it has no tokens.");
  if (std::ssize(encoding.ids) > max_tokens_) {
    fail("it has {} token ids, but the model takes {}. Only a text is cut to fit.",
         encoding.ids.size(), max_tokens_);
  }
  for (const int32_t id : encoding.ids) {
    if (id < 0 || id >= bounds_.ids)
      fail("the token {} is outside the vocabulary of {}.", id, bounds_.ids);
  }
  if (std::ranges::any_of(encoding.type_ids, [&](int32_t type) { return type >= bounds_.types; }))
    fail("the model has only {}, so it takes no pair.", counted(bounds_.types, "token type"));
}

std::vector<TaskRunner::Tokenized> TaskRunner::tokenize(std::span<const TextItem> items,
                                                        int64_t first,
                                                        bool keeps_empty_pairs) const {
  std::vector<Tokenized> chunk(items.size());
  const auto passes = [&](Tokenized& text, const auto& checked) {
    try {
      check(checked);
    } catch (const Error& error) {
      text = {text.index, {}, error.what()};
    }
    return text.error.empty();
  };
  std::deque<std::string> prompted;
  std::vector<TextInput> inputs;
  std::vector<Tokenized*> owners;
  for (size_t i = 0; i < items.size(); ++i) {
    chunk[i].index = first + static_cast<int64_t>(i);
    if (!passes(chunk[i], items[i])) continue;
    if (const auto* text = std::get_if<std::string>(&items[i].text)) {
      if (!settings_.prompt.empty()) text = &prompted.emplace_back(settings_.prompt + *text);
      inputs.push_back({*text, items[i].pair});
      if (items[i].pair == "" && !keeps_empty_pairs) inputs.back().pair.reset();
      owners.push_back(&chunk[i]);
    } else {
      chunk[i].encoding.ids = std::get<std::vector<int32_t>>(items[i].text);
    }
  }
  if (tokenizer_) {
    auto owner = owners.begin();
    for (Encoding& encoding : tokenizer_->encode_all(inputs, max_tokens_)) {
      if (!tokenizer_->gives_type_ids()) encoding.type_ids.clear();
      (*owner++)->encoding = std::move(encoding);
    }
  }
  for (Tokenized& text : chunk) {
    if (text.error.empty()) passes(text, text.encoding);
  }
  // Those that failed come last.
  std::ranges::stable_sort(chunk, std::greater(),
                           [](const Tokenized& text) { return text.encoding.ids.size(); });
  return chunk;
}

std::vector<std::span<TaskRunner::Tokenized>> TaskRunner::cut_batches(
    std::span<Tokenized> sorted) const {
  const Instance& device = *replicas_[0];
  const int64_t most_tokens = device.tokens_in_a_step() * (is_gpu(device) ? kStepsInABatch : 1);
  const auto most_texts = static_cast<size_t>(device.texts_in_a_call());
  std::vector<std::span<Tokenized>> batches;
  for (size_t first = 0, end = 0; first < sorted.size(); first = end) {
    for (int64_t tokens = 0; end < sorted.size(); ++end) {
      tokens += std::ssize(sorted[end].encoding.ids);
      if (end > first && (tokens > most_tokens || end - first == most_texts)) break;
    }
    batches.push_back(sorted.subspan(first, end - first));
  }
  return batches;
}

void TaskRunner::run_batch(std::span<Tokenized> batch, Job& job) {
  std::vector<TextTokens> texts;
  texts.reserve(batch.size());
  for (const Tokenized& text : batch) texts.push_back({text.encoding.ids, text.encoding.type_ids});
  const Tensor result = instances_.lend(
      [&] { return replicas_[made_++ % replicas_.size()]->another(); },
      [&](auto& instance) { return instance->encode(pack_texts(texts), job.request.is_alone); });
  const float* next = result.as<float>();
  for (Tokenized& text : batch) {
    const size_t vectors = settings_.task == Task::classify_tokens ? text.encoding.ids.size() : 1;
    const std::span<const float> values(next, vectors * settings_.width);
    next += values.size();
    if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      job.sink(text.index, values);
    } else {
      text.error = "the model's result is NaN or infinite. " + nan_causes_;
    }
  }
  job.report_on(batch);
  const int64_t done = job.done += std::ssize(batch);
  if (job.request.progress) job.request.progress(done);
}

TextReport TaskRunner::run(const TextRequest& request, const Sink& sink) {
  const size_t threads = is_gpu(*replicas_[0]) ? kThreadsForAGpu * replicas_.size() : 1;
  Job job(*this, request, sink);
  const auto work = [&](std::optional<Job::Batch> batch) {
    try {
      for (batch = batch ? batch : job.take(); batch; batch = job.take()) {
        check_interruption();
        run_batch(batch->texts, job);
      }
    } catch (...) {
      job.has_failed = true;
      throw;
    }
  };
  // A short request needs no further thread.
  const std::optional<Job::Batch> first = job.take();
  const bool is_short = !first || first->texts.size() == request.items.size();
  std::vector<std::future<void>> others(is_short ? 0 : threads - 1);
  for (auto& other : others) other = std::async(std::launch::async, work, std::nullopt);
  work(first);
  for (auto& other : others) other.get();
  return std::move(job.report);
}

}  // namespace tinyfuse
