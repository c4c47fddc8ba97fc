// Continuous batching on one replica: a finished text's slot goes to the next prompt in the queue.
#pragma once

#include "engine/generate/completion.h"
#include "engine/generate/job_queue.h"

namespace tinyfuse {

// Works until the queue is empty for good, or cancelled. `model` has begun a batch of this size.
void run_batch(Instance& model, int64_t size, const Vocabulary& vocabulary, JobQueue& queue);

}  // namespace tinyfuse
