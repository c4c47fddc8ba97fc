// Times one call of a program, replayed from a CUDA graph, in the way that peers/timing.py does.
#pragma once

#include <functional>
#include <vector>

#include "runtime/launcher.h"

namespace tinyfuse {

inline constexpr int kReplaysPerSample = 5;

// A call whose inputs are on the GPU.
struct TimedCall {
  const Program& program;
  BoundProgram bound;
  CudaGraph graph;
  int replays = kReplaysPerSample;       // in one sample
  int steps = 1;                         // in one replay
  std::function<void()> rewind = [] {};  // queues what must come before a sample
};

double median_microseconds(const Stream& stream, const TimedCall& call);

// Each launch's median time within a whole call, without overlap, and with the cost of one event.
std::vector<double> time_launches(const Stream& stream, const TimedCall& call);

// For each stage of a persistent program, the mean time from the end of the stage before it. The
// clock ticks too slowly for a median.
std::vector<double> time_stages(const Stream& stream, const TimedCall& call, const Bindings& sizes);

}  // namespace tinyfuse
