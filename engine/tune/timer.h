// Captures one call of a program on seeded inputs in a CUDA graph, and times it and its parts.
#pragma once

#include <vector>

#include "ir/plan/select_program.h"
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

// `source` is the graph as it was read.
TimedCall prepare_call(Executor& executor, const Graph& source, const Selection& selection,
                       const CallManner& manner = {});

double median(std::vector<double> values);

inline constexpr double kSamplingSeconds = 2;

// Of one call or decode step, replayed from its CUDA graph. No sample starts after `seconds`.
double median_microseconds(const Stream& stream, const TimedCall& call,
                           double seconds = kSamplingSeconds);

// Each launch's median time within a whole call, without overlap, and with the cost of one event.
std::vector<double> time_launches(const Stream& stream, const TimedCall& call);

// For each stage of a persistent program, the mean time from the end of the stage before it. The
// clock ticks too slowly for a median.
std::vector<double> time_stages(const Stream& stream, const TimedCall& call);

}  // namespace tinyfuse
