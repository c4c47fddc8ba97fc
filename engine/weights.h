// Serves a graph's weight nodes from a checkpoint, or at random.
#pragma once

#include "engine/source.h"
#include "ir/evaluate.h"
#include "runtime/loaded_plan.h"

namespace tinyfuse {

// Downloads the weights if need be, and checks every one's name and shape before it reads any. The
// result is safe to call from several threads, and keeps no tensor.
LeafSource open_weights(const Source& source);

// Runs the plan's work on those weights, a buffer at a time.
WeightSource prepare_weights(const Plan& plan, LeafSource checkpoint);

// Keeps each tensor that `weights` gives. Copies share them, also between threads.
LeafSource remember(LeafSource weights);

}  // namespace tinyfuse
