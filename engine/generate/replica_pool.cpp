// Chooses the batch size, and feeds prompts to the replicas' threads.
#include "engine/generate/replica_pool.h"

#include <algorithm>
#include <bit>
#include <thread>

#include "engine/generate/scheduler.h"
#include "engine/load/build.h"
#include "support/error.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

// More rows amortise the weight reads, but each adds KV cache traffic and a full context's memory.
constexpr int64_t kMostRows = 512;
// Up to this batch size a step costs little more than one row's, and each size needs new kernels.
constexpr int64_t kFewestRows = 8;
// BLAS repacks a weight for each product of several rows, so a CPU gains only from a dozen or so.
constexpr int64_t kRowsOnCpu = 16;
// Prompts are queued in lots of this many batches. Each lot is sorted by length, so that prompts
// that are prefilled together need little padding. The first lots are smaller, to start sooner.
constexpr size_t kBatchesInALot = 4;

// How many KV cache slots fit in half of the memory that the weights leave on the smallest GPU.
int64_t slots_that_fit(const Source& source, const Options& options) {
  if (!choose_gpu(options, false).gpu) return kRowsOnCpu;
  const CompileOptions chosen = compile_options(source, options);
  const CpuGraphs graphs =
      with_error_context(source.name, [&] { return prepare_for_cpu(source.graph(), chosen); });
  if (!graphs.step) return 1;
  const auto bytes_of = [&](Op op) {
    int64_t count = 0;
    for (const NodeId id : nodes_of(*graphs.step, op))
      count += range_of(element_count((*graphs.step)[id].shape())).max;
    return count * size_of(chosen.dtype.value_or(DType::f16));
  };
  const std::vector<int> ordinals = ordinals_of(options);
  int64_t memory = INT64_MAX;
  for (const int ordinal : ordinals) {
    const auto whole = static_cast<int64_t>(find_gpu(ordinal).memory_bytes);
    memory = std::min(memory, whole / std::ranges::count(ordinals, ordinal));
  }
  const int64_t slot = bytes_of(Op::state) + 2 * sizeof(float) * graphs.language_model->vocabulary;
  return std::max<int64_t>((memory - bytes_of(Op::weight)) / 2 / slot, 1);
}

}  // namespace

void BatchNeeds::add(const Source& source, int64_t length, const GenerateOptions& options) {
  if (length + options.max_tokens <= tokens) return;
  if (length <= tokens || options.truncate_left || how_to_fit(source, length))
    tokens = length + options.max_tokens;
}

BatchSetup set_up_batch(const Source& source, const Options& given, const BatchNeeds& needs) {
  Options options = with_context_for(given, source, needs.tokens);
  if (needs.batch) {
    options = with_error_context(phrase("[[batch={}]]", *needs.batch),
                                 [&] { return with_capacity_for(options, source, *needs.batch); });
  } else if (!source.plan && !options.max_batch) {
    const auto most =
        static_cast<int64_t>(std::bit_floor<uint64_t>(slots_that_fit(source, options)));
    options = with_batch_up_to(options, source,
                               std::min(std::clamp(needs.prompts, kFewestRows, kMostRows), most));
  }
  const LanguageModel limits = limits_of(source, options);
  if (source.plan && !needs.batch && needs.prompts > 1 && limits.max_batch == 1)
    options.note(one_row_note());
  return {options, limits, std::min(needs.batch.value_or(limits.max_batch), limits.max_batch)};
}

void fit_job(Job& job, const Vocabulary& vocabulary, const LanguageModel& limits,
             const Source& source) {
  check_options(job.options);
  job.prompt = fit_prompt(std::move(job.prompt), job.options, vocabulary, limits);
  require_fit(job.prompt, limits, source);
}

ReplicaPool::ReplicaPool(const Source& source, const BatchSetup& setup, const Instance* loaded)
    : batch_(setup.batch) {
  const bool lends = loaded != nullptr && loaded->language_model().max_batch >= batch_ &&
                     loaded->language_model().capacity == setup.limits.capacity;
  replicas_ = open_replicas(source, setup.options, {.run = false, .batch = batch_},
                            lends ? loaded->another() : nullptr);
  note_if_uncached(*replicas_.front(), setup.options);
  with_error_context(phrase("with [[batch={}]]", batch_), [&] {
    parallel_for(replicas_.size(), [&](size_t i) { replicas_[i]->begin_batch(batch_); });
  });
}

void ReplicaPool::run(const Vocabulary& vocabulary, const JobSource& source, const JobSink& sink) {
  JobQueue queue(replicas_.size());
  std::vector<std::jthread> threads;
  // Cancels the queue before the threads are joined, however this call ends.
  const std::unique_ptr<JobQueue, void (*)(JobQueue*)> until_done(
      &queue, [](JobQueue* each) { each->cancel(); });
  for (const std::unique_ptr<Instance>& replica : replicas_) {
    threads.emplace_back([&, model = replica.get()] {
      try {
        run_batch(*model, batch_, vocabulary, queue);
        queue.leave(nullptr);
      } catch (...) {
        queue.leave(std::current_exception());
      }
    });
  }
  const size_t slots = batch_ * replicas_.size();
  for (size_t fed = 0;;) {
    JobQueue::News news = queue.await_news(kBatchesInALot * slots);
    if (!sink(news.finished)) return;
    if (news.is_over && news.failure) std::rethrow_exception(news.failure);
    if (news.is_over) return;
    if (!news.wants_jobs) continue;
    std::vector<Job> jobs = source(std::clamp(fed, slots, kBatchesInALot * slots));
    fed += jobs.size();
    std::ranges::stable_sort(jobs, std::greater(),
                             [](const Job& job) { return job.prompt.size(); });
    queue.add(std::move(jobs));
  }
}

}  // namespace tinyfuse
