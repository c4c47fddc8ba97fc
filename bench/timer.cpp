// Warm-ups, samples between CUDA events, and their medians.
#include "bench/timer.h"

#include <algorithm>
#include <numeric>

namespace tinyfuse {
namespace {

constexpr int kWarmUps = 20;
constexpr int kSamples = 15;

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void replay(const Stream& stream, const TimedCall& call, int count) {
  for (int i = 0; i < count; ++i) stream.replay(call.graph);
}

}  // namespace

double median_microseconds(const Stream& stream, const TimedCall& call) {
  for (int done = 0; done < kWarmUps; done += call.replays * call.steps) {
    call.rewind();
    replay(stream, call, call.replays);
  }
  std::vector<double> samples(kSamples);
  for (double& sample : samples) {
    call.rewind();
    sample = stream.time([&] { replay(stream, call, call.replays); }) / (call.replays * call.steps);
  }
  return median(samples);
}

std::vector<double> time_launches(const Stream& stream, const TimedCall& call) {
  const Driver& api = stream.device().enter();
  const size_t count = call.program.launches.size();
  std::vector<std::shared_ptr<void>> events(count + 1);
  for (std::shared_ptr<void>& event : events) {
    cuda::Handle handle = nullptr;
    check_cuda(api.event_create(&handle, 0), "create an event");
    event = stream.device().own(handle, api.event_destroy);
  }
  std::vector<std::vector<double>> samples(count);
  for (int sample = 0; sample < kSamples; ++sample) {
    // Earlier calls are queued first, so that the GPU never waits for the host.
    call.rewind();
    replay(stream, call, call.replays - 1);
    for (size_t i = 0; i <= count; ++i) {
      check_cuda(api.event_record(events[i].get(), stream.handle()), "record an event");
      if (i < count) call.bound.launch_one(stream, i);
    }
    stream.synchronize();
    for (size_t i = 0; i < count; ++i) {
      float milliseconds = 0;
      check_cuda(api.event_elapsed(&milliseconds, events[i].get(), events[i + 1].get()),
                 "read a timer");
      samples[i].push_back(1000.0 * milliseconds);
    }
  }
  std::vector<double> medians(count);
  std::transform(samples.begin(), samples.end(), medians.begin(), median);
  return medians;
}

std::vector<double> time_stages(const Stream& stream, const TimedCall& call,
                                const Bindings& sizes) {
  const Launch& launch = call.program.launches[0];
  const size_t stages = launch.stages.size();
  const size_t blocks = evaluate(launch.blocks, sizes);
  std::vector<uint32_t> clocks(call.steps * stages * blocks);
  const DeviceMemory memory(stream.device(), clocks.size() * sizeof(uint32_t), "the clocks");
  std::vector<std::vector<double>> samples(stages);
  for (int sample = 0; sample < kSamples; ++sample) {
    call.rewind();
    call.bound.launch_steps(stream, call.steps, memory.address());
    stream.download(clocks.data(), memory.address(), memory.bytes());
    stream.synchronize();
    uint32_t earlier_end = 0;
    for (size_t i = 0; i < call.steps * stages; ++i) {
      uint32_t end = 0;  // when the last block ends it; the clock wraps, so times count from one
      for (size_t block = 0; block < blocks; ++block)
        end = std::max(end, clocks[i * blocks + block] - clocks[0] + (1U << 30));
      if (i >= stages) samples[i % stages].push_back((end - earlier_end) / 1000.0);
      earlier_end = end;
    }
  }
  std::vector<double> means(stages);
  std::transform(
      samples.begin(), samples.end(), means.begin(), [](const std::vector<double>& each) {
        return std::accumulate(each.begin(), each.end(), 0.0) / static_cast<double>(each.size());
      });
  return means;
}

}  // namespace tinyfuse
