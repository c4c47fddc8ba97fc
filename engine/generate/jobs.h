// Runs a list or a file of prompts on the schedulers of a model's replicas.
#pragma once

#include <functional>

#include "engine/generate/completion.h"
#include "engine/generate/job_queue.h"

namespace tinyfuse {

// Gives about `count` more jobs. An empty list means the end of the input.
using JobSource = std::function<std::vector<Job>(size_t count)>;
// Takes jobs in the order of their finishing, and says whether to go on. It is called ten times a
// second or more, with none if need be.
using JobSink = std::function<bool(std::span<FinishedJob> finished)>;

// Each replica has up to `batch` jobs in progress, on a thread of its own. Every callback runs on
// the caller's. If a replica fails, the sink gets all that was finished before that is thrown.
void run_jobs(std::span<SharedScheduler* const> replicas, int64_t batch,
              const Vocabulary& vocabulary, const JobSource& source, const JobSink& sink);

}  // namespace tinyfuse
