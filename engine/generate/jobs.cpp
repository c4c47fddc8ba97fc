// Feeds prompts to a thread for each replica, which keeps that replica's batch full.
#include "engine/generate/jobs.h"

#include <algorithm>
#include <thread>

#include "support/error.h"
#include "support/interruption.h"

namespace tinyfuse {
namespace {

// Prompts are queued in lots of this many batches. The first lots are smaller, to start sooner.
constexpr size_t kBatchesInALot = 4;

class Replica {
 public:
  Replica(SharedScheduler& scheduler, int64_t batch, const Vocabulary& vocabulary)
      : caller_(scheduler),
        language_(scheduler.model().language_model()),
        batch_(batch),
        vocabulary_(vocabulary) {}

  void serve(JobQueue& queue) {
    const InterruptionScope until_cancelled([&] { return !queue.is_cancelled(); });
    while (std::optional<std::vector<Job>> jobs = queue.take(batch_ - running_.size())) {
      if (jobs->empty() && running_.empty()) return;
      streams_ =
          streams_ || std::ranges::any_of(*jobs, [](const Job& job) { return !!job.on_piece; });
      for (Job& job : *jobs) start(std::move(job));
      const std::vector<Update> updates = running_.empty() ? std::vector<Update>() : caller_.wait();
      const auto take_in = [&] {
        for (const Update& update : updates) extend(update);
      };
      streams_ ? queue.hand_over(take_in) : take_in();
      queue.hand_back(std::exchange(finished_, {}));
      for (const Update& update : updates) {
        if (update.failure) std::rethrow_exception(update.failure);
      }
    }
  }

 private:
  struct Running {
    JobLabel label;
    Generation generation;
  };

  void start(Job job) {
    Generation generation(vocabulary_, language_, std::move(job.prompt), job.options,
                          std::move(job.on_piece));
    if (generation.has_ended()) return finished_.push_back({job.label, generation.finish()});
    Request request = generation.take_request();
    request.fixed_batch = batch_;
    running_.emplace(caller_.add(std::move(request)), Running{job.label, std::move(generation)});
  }

  void extend(const Update& update) {
    const auto found = running_.find(update.request);
    if (found == running_.end() || update.failure) return;
    auto& [label, generation] = found->second;
    if (update.error.empty()) generation.add(update);
    if (update.error.empty() && !generation.has_ended()) return;
    if (!update.has_ended) caller_.cancel(update.request);
    finished_.push_back(
        {label, update.error.empty() ? generation.finish() : FullCompletion(), update.error});
    running_.erase(found);
  }

  SharedScheduler::Caller caller_;
  const LanguageModel& language_;
  int64_t batch_;
  const Vocabulary& vocabulary_;
  bool streams_ = false;
  std::map<int64_t, Running> running_;  // by request
  std::vector<FinishedJob> finished_;
};

}  // namespace

void run_jobs(std::span<SharedScheduler* const> replicas, int64_t batch,
              const Vocabulary& vocabulary, const JobSource& source, const JobSink& sink) {
  JobQueue queue(replicas.size());
  std::vector<std::jthread> threads;
  // Cancels the queue before the threads are joined, however this call ends.
  const std::unique_ptr<JobQueue, void (*)(JobQueue*)> until_done(
      &queue, [](JobQueue* each) { each->cancel(); });
  for (SharedScheduler* scheduler : replicas) {
    threads.emplace_back([&, scheduler] {
      try {
        Replica(*scheduler, batch, vocabulary).serve(queue);
        queue.leave(nullptr);
      } catch (...) {
        queue.leave(std::current_exception());
      }
    });
  }
  const size_t rows = batch * replicas.size();
  for (size_t fed = 0;;) {
    JobQueue::News news = queue.await_news(kBatchesInALot * rows);
    if (!sink(news.finished)) return;
    if (news.is_over && news.failure) std::rethrow_exception(news.failure);
    if (news.is_over) return;
    if (!news.wants_jobs) continue;
    std::vector<Job> jobs = source(std::clamp(fed, rows, kBatchesInALot * rows));
    fed += jobs.size();
    queue.add(std::move(jobs));
  }
}

}  // namespace tinyfuse
