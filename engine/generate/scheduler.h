// Runs continuous batching on one replica: a finished sequence's slot goes to the next prompt.
#pragma once

#include "engine/generate/completion.h"
#include "engine/generate/job_queue.h"

namespace tinyfuse {

// Runs until the queue ends or is cancelled. model.begin_batch(size) must have been called.
void run_batch(Instance& model, int64_t size, const Vocabulary& vocabulary, JobQueue& queue);

}  // namespace tinyfuse
