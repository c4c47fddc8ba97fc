// Captures one call of a program on seeded inputs in a CUDA graph, to be timed.
#pragma once

#include <functional>
#include <optional>

#include "ir/plan/select_program.h"
#include "ir/sampling.h"
#include "runtime/executor.h"

namespace tinyfuse {

// A sample of decode is this many steps, up to the end of the context.
inline constexpr int kDecodePositions = 16;

// It lasts until its executor binds another call.
struct TimedCall {
  const Program& program;
  Bindings sizes;
  BoundProgram bound;
  std::optional<SharedWords> history;
  CudaGraph graph;
  int replays = 5;                       // in one sample
  int steps = 1;                         // in one replay
  std::function<void()> rewind = [] {};  // queues what must come before a sample
};

struct CallManner {
  Sampling sampling;
  std::optional<int64_t> context;  // at which decode ends, if that is not the call's
  int repeats = 1;                 // of a forward call, in one CUDA graph
};

// `source` is the graph as it was read. A decode step's rows hold no tokens yet.
Tensors seeded_inputs(const Plan& plan, Role role, const Graph& source, const Bindings& sizes);

TimedCall prepare_call(Executor& executor, const Graph& source, const Selection& selection,
                       const CallManner& manner = {});

}  // namespace tinyfuse
