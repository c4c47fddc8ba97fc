// Streams a checkpoint's large matrices to a GPU as they are stored, and prepares them there.
//
// That covers casts, a norm's gain, merging, reordering and transposes, which round alike on the
// CPU and the GPU. So a checkpoint gives the bits of its bundle. Meanwhile the GPU also holds the
// stored form of one matrix. The CPU takes over where that memory or NVRTC is missing.
#pragma once

#include "engine/weights/weights.h"
#include "passes/graph/weight_pieces.h"

namespace tinyfuse {

// The CPU prepares fewer elements than this in about 0.1 s. Kernels take longer to compile, but
// only once, and beside the model's own.
inline constexpr int64_t kWorthKernels = 1 << 26;

// It gives the bits that prepare_weights does. It leaves to that whatever is not finite, which is
// then refused by name, and whatever it lacks the GPU's memory or NVRTC for.
WeightStreamer stream_weights(Weights weights, PieceSizes sizes = {},
                              int64_t worth_kernels = kWorthKernels);

}  // namespace tinyfuse
