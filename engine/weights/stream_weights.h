// Streams a checkpoint's large matrices to a GPU as they are stored, and prepares them there.
#pragma once

#include "engine/weights/weights.h"
#include "passes/graph/weight_pieces.h"

namespace tinyfuse {

// The CPU prepares fewer elements than this in about the time that kernels take to compile.
inline constexpr int64_t kWorthKernels = 1 << 28;

// It gives the bits that prepare_weights does. It leaves to that whatever is not finite, which is
// then refused by name, and whatever it lacks the GPU's memory or NVRTC for.
WeightStreamer stream_weights(Weights weights, PieceSizes sizes = {},
                              int64_t worth_kernels = kWorthKernels);

}  // namespace tinyfuse
