// Serves a graph's weight nodes from a checkpoint, or at random.
#pragma once

#include "engine/source.h"
#include "ir/evaluate.h"

namespace tinyfuse {

// Downloads the weights if need be, and checks every one's name and shape before it reads any. The
// result is safe to call from several threads, and keeps no tensor.
LeafSource open_weights(const Source& source);

// Keeps each tensor that `weights` gives. For one thread.
LeafSource remember(LeafSource weights);

}  // namespace tinyfuse
