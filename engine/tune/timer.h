// Times a call, and its parts.
#pragma once

#include <vector>

#include "engine/tune/timed_call.h"

namespace tinyfuse {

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
