// Runs many prompts at once on a language model's replicas.
#pragma once

#include <functional>

#include "engine/generate/completion.h"
#include "engine/generate/job_queue.h"
#include "engine/run/open.h"

namespace tinyfuse {

// The capacity that a set of prompts needs.
struct BatchNeeds {
  int64_t prompts = 0;
  int64_t tokens = 0;            // of the longest prompt, with its new ones
  std::optional<int64_t> batch;  // the user's choice

  // Raises `tokens` for a prompt, unless it is too long for any capacity.
  void add(const Source& source, int64_t length, const GenerateOptions& options);
};

struct BatchSetup {
  Options options;  // with that capacity, as far as the model allows
  LanguageModel limits;
  int64_t batch = 0;  // sequences on each replica
};

// Throws an Error for a batch that the model or the plan cannot take.
BatchSetup set_up_batch(const Source& source, const Options& options, const BatchNeeds& needs);

// Checks a job, and cuts its prompt if its options allow. Throws an Error that names the cause.
void fit_job(Job& job, const Vocabulary& vocabulary, const LanguageModel& limits,
             const Source& source);

// Gives about `count` more jobs. An empty list means the end of the input.
using JobSource = std::function<std::vector<Job>(size_t count)>;
// Takes jobs in the order of their finishing, and says whether to go on. It is called ten times a
// second or more, with none if need be.
using JobSink = std::function<bool(std::span<FinishedJob> finished)>;

class ReplicaPool {
 public:
  // `loaded` lends its weights to the first replica, if it has the capacity.
  ReplicaPool(const Source& source, const BatchSetup& setup, const Instance* loaded = nullptr);

  int64_t batch() const { return batch_; }
  int64_t capacity() const { return replicas_.front()->language_model().capacity; }
  size_t replica_count() const { return replicas_.size(); }

  // Each replica works on a thread of its own, and both callbacks run on the caller's. If a replica
  // fails, the sink gets all that was finished before the failure is thrown.
  void run(const Vocabulary& vocabulary, const JobSource& source, const JobSink& sink);

 private:
  Replicas replicas_;
  int64_t batch_;
};

}  // namespace tinyfuse
