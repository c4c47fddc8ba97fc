// Times calls between CUDA events after a warm-up, and takes the medians.
#include "engine/tune/timer.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "engine/tune/seeded_step.h"

namespace tinyfuse {
namespace {

constexpr int kWarmUps = 20;
constexpr int kSamples = 15;

// Calls `sample` kSamples times. A slow call, whose time varies least, is sampled less.
void take_samples(const std::function<void()>& sample, double seconds = kSamplingSeconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  for (int taken = 0; taken < kSamples && std::chrono::steady_clock::now() < deadline; ++taken)
    sample();
}

double mean(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

void replay(const Stream& stream, const TimedCall& call, int count) {
  for (int i = 0; i < count; ++i) stream.replay(call.graph);
}

// A decode step advances its rows' lengths, so each sample rewinds them.
TimedCall prepare_step(Executor& executor, const Program& program, const Bindings& sizes,
                       const CallManner& manner) {
  const int64_t batch = sizes.at(step::kBatch);
  const bool decodes = program.role == Role::decode;
  const int64_t context = manner.context.value_or(sizes.at(step::kContext));
  const auto positions = static_cast<int>(std::min<int64_t>(kDecodePositions, context));
  std::vector<SeededRow> rows = even_rows(program.role, sizes, context - positions);
  for (SeededRow& row : rows) row.sampling = manner.sampling;
  const Tensors inputs = seeded_step(executor.plan(), rows, sizes);
  const Tensor first_lengths = inputs.at(step::kLengths);

  // As in generation, a token goes to host memory and to where the next decode step reads it.
  const SharedWords history(executor.device(), 2 * batch * step::kMostRepeats);
  CallAddresses addresses = executor.stage(program, sizes, inputs);
  addresses.outputs[step::kHistory] = history.address();
  if (decodes) addresses.outputs[step::kNext] = addresses.inputs.at(step::kIds);
  TimedCall call{program, sizes, executor.bind(program, sizes, addresses), history};
  executor.finish();

  const Stream& stream = executor.stream();
  const bool is_persistent = program.schedule == DecodeMode::persistent;
  if (decodes) (is_persistent ? call.steps : call.replays) = positions;
  if (is_persistent) call.replays = 1;
  call.graph = stream.capture([&] {
    is_persistent ? call.bound.launch_steps(stream, call.steps) : call.bound.launch(stream);
  });
  if (!decodes) return call;
  const cuda::Address lengths = addresses.inputs.at(step::kLengths);
  call.rewind = [&stream, lengths, first_lengths] {
    stream.upload(lengths, first_lengths.data.get(), first_lengths.bytes());
  };
  return call;
}

}  // namespace

TimedCall prepare_call(Executor& executor, const Graph& source, const Selection& selection,
                       const CallManner& manner) {
  const Program& program = executor.plan().programs[selection.program];
  const Bindings sizes = executor.complete(selection.sizes);
  if (samples(program.role)) return prepare_step(executor, program, sizes, manner);
  const Tensors inputs = seeded_inputs(executor.plan(), program.role, source, sizes);
  TimedCall call{program, sizes,
                 executor.bind(program, sizes, executor.stage(program, sizes, inputs))};
  executor.finish();
  call.steps = manner.repeats;
  call.graph = executor.stream().capture([&] {
    for (int i = 0; i < manner.repeats; ++i) call.bound.launch(executor.stream());
  });
  return call;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

double median_microseconds(const Stream& stream, const TimedCall& call, double seconds) {
  for (int done = 0; done < kWarmUps; done += call.replays * call.steps) {
    call.rewind();
    replay(stream, call, call.replays);
  }
  std::vector<double> samples;
  take_samples(
      [&] {
        call.rewind();
        samples.push_back(stream.time([&] { replay(stream, call, call.replays); }) /
                          (call.replays * call.steps));
      },
      seconds);
  return median(samples);
}

std::vector<double> time_launches(const Stream& stream, const TimedCall& call) {
  const size_t count = call.program.launches.size();
  std::vector<std::vector<double>> samples(count);
  take_samples([&] {
    // Earlier calls are queued first, so that the GPU never waits for the host.
    call.rewind();
    replay(stream, call, call.replays - 1);
    const std::vector<double> times =
        stream.time_each(count, [&](size_t i) { call.bound.launch_one(stream, i); });
    for (size_t i = 0; i < count; ++i) samples[i].push_back(times[i]);
  });
  std::vector<double> medians(count);
  std::transform(samples.begin(), samples.end(), medians.begin(), median);
  return medians;
}

std::vector<double> time_stages(const Stream& stream, const TimedCall& call) {
  const Launch& launch = call.program.launches[0];
  const size_t stages = launch.stages.size();
  const size_t blocks = evaluate(launch.blocks, call.sizes);
  std::vector<uint32_t> clocks(call.steps * stages * blocks);
  const DeviceMemory memory(stream.device(), clocks.size() * sizeof(uint32_t), "the clocks");
  std::vector<std::vector<double>> samples(stages);
  take_samples([&] {
    call.rewind();
    call.bound.launch_steps(stream, call.steps, memory.address());
    stream.download(clocks.data(), memory.address(), memory.bytes());
    stream.synchronize();
    constexpr uint32_t kFirst = 1U << 30;  // the clock wraps, so times count from one of them
    uint32_t earlier_end = kFirst;
    for (size_t i = 0; i < call.steps * stages; ++i) {
      uint32_t end = 0;  // when the last block ends it
      for (size_t block = 0; block < blocks; ++block)
        end = std::max(end, clocks[i * blocks + block] - clocks[0] + kFirst);
      // The first step has the kernel's start in it.
      if (i >= stages || call.steps == 1)
        samples[i % stages].push_back((end - earlier_end) / 1000.0);
      earlier_end = end;
    }
  });
  std::vector<double> means(stages);
  std::transform(samples.begin(), samples.end(), means.begin(), mean);
  return means;
}

}  // namespace tinyfuse
