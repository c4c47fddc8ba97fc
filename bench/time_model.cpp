// tinyfuse_time GRAPH CASE... [--launches]: tinyfuse's side of bench/run.py, one JSON line a case.
// A case is decode-BATCHxCONTEXT or prefill-BATCHxTOKENS, in f16 with random weights and tokens.
#include <algorithm>
#include <cstring>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <sstream>

#include "engine/build.h"
#include "engine/model.h"
#include "engine/weights.h"
#include "ir/select_program.h"
#include "runtime/executor.h"
#include "runtime/kernel_cache.h"
#include "runtime/nvrtc.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using Json = nlohmann::ordered_json;

// The first three are the same as in peer.py.
constexpr int kWarmUps = 20;
constexpr int kSamples = 15;
constexpr int kReplaysPerSample = 5;
constexpr int kDecodePositions = 16;  // a sample of decode is these, up to the end of the context

struct Case {
  std::string name;
  bool decode = false;
  int64_t batch = 0;
  int64_t length = 0;
};

Case read_case(const std::string& name) {
  Case result{name, name.starts_with("decode-")};
  std::istringstream shape(name.substr(name.find('-') + 1));
  char times = 0;
  shape >> result.batch >> times >> result.length;
  const bool parsed = (result.decode || name.starts_with("prefill-")) && !shape.fail() &&
                      shape.eof() && times == 'x';
  if (!parsed || result.batch < 1 || result.length <= (result.decode ? kDecodePositions : 0)) {
    fail(
        "\"{}\" is not a case. Write decode-BATCHxCONTEXT, with a context above {}, or "
        "prefill-BATCHxTOKENS.",
        name, kDecodePositions);
  }
  return result;
}

// The plan that `generate --max-batch` would run.
std::shared_ptr<LoadedPlan> load(const std::string& graph, int64_t batch, const Gpu& gpu) {
  const Options options{.weights = "random", .dtype = DType::f16, .max_batch = batch};
  const Source source = resolve_source(graph, options);
  Plan plan = build(source, options, gpu).plan;
  if (!has_cache(plan)) fail("{} is not a language model with a KV cache", graph);
  const Preload preload{.roles = {Role::prefill, Role::decode}};
  return std::make_shared<LoadedPlan>(std::move(plan), gpu, preload, open_weights(source),
                                      build_cubins);
}

// One step, with its inputs on the GPU. It lasts until the executor's next one.
struct Step {
  const Program& program;
  BoundProgram bound;
  cuda::Address lengths;
  Tensor first_lengths;
};

// Random tokens, sampled greedily, onto rows that hold `length` tokens.
Step prepare(Executor& executor, const SharedWords& history, int64_t batch, int64_t tokens,
             int64_t length) {
  const Plan& plan = executor.plan();
  const Selection selection = select_step(
      plan, executor.complete({{step::kBatch, batch}, {step::kTokens, tokens}}), length);
  const Program& program = plan.programs[selection.program];

  std::mt19937 random;
  std::vector<int32_t> ids(batch * tokens);
  for (int32_t& id : ids)
    id = static_cast<int32_t>(random() % plan.language_model.value().vocabulary);
  Tensors inputs = step_inputs(make_ids(ids, {batch, tokens}), length);
  const std::vector<Sampling> greedy(batch);
  const Tensor& sampling = inputs[step::kSampling] =
      Tensor::zeros(DType::i32, {batch, kSamplingWords});
  std::memcpy(sampling.data.get(), greedy.data(), sampling.bytes());

  // As in generation, a token goes to host memory and to where the next decode step reads it.
  CallAddresses call = executor.stage(program, selection.sizes, inputs);
  call.outputs[step::kHistory] = history.address();
  if (tokens == 1) call.outputs[step::kNext] = call.inputs.at(step::kIds);
  Step prepared{program, executor.bind(program, selection.sizes, call),
                call.inputs.at(step::kLengths), inputs.at(step::kLengths)};
  executor.finish();
  return prepared;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// Each launch's median time within a whole step, without overlap, and with the cost of one event.
// `lead_in` queues earlier steps, so that the GPU never waits for the host.
std::vector<double> time_launches(const Stream& stream, const Step& timed,
                                  const std::function<void()>& lead_in) {
  const Driver& api = stream.device().enter();
  const size_t count = timed.program.launches.size();
  std::vector<std::shared_ptr<void>> events(count + 1);
  for (std::shared_ptr<void>& event : events) {
    cuda::Handle handle = nullptr;
    check_cuda(api.event_create(&handle, 0), "create an event");
    event = stream.device().own(handle, api.event_destroy);
  }
  std::vector<std::vector<double>> samples(count);
  for (int sample = 0; sample < kSamples; ++sample) {
    lead_in();
    for (size_t i = 0; i <= count; ++i) {
      check_cuda(api.event_record(events[i].get(), stream.handle()), "record an event");
      if (i < count) timed.bound.launch_one(stream, i);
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

Json group_by_kernel(const Plan& plan, const Program& program, const std::vector<double>& times) {
  Json kernels = Json::array();
  std::map<int, size_t> places;
  for (size_t i = 0; i < times.size(); ++i) {
    const int index = program.launches[i].kernel;
    if (places.emplace(index, kernels.size()).second) {
      const KernelCode& kernel = plan.kernels[index];
      kernels.push_back({{"name", kernel.name}, {"schedule", kernel.schedule}});
    }
    kernels[places[index]]["microseconds"].push_back(times[i]);
  }
  return kernels;
}

Json time_case(const std::shared_ptr<LoadedPlan>& loaded, const Case& work, bool each_launch) {
  const Plan& plan = loaded->plan();
  const int64_t capacity = plan.language_model.value().capacity;
  if (work.length > capacity) fail("{}: the context holds {} tokens", work.name, capacity);
  const SharedWords history(loaded->device(), work.batch * (capacity + 1));
  Executor executor(loaded);
  const Stream& stream = executor.stream();

  const int64_t cached = work.decode ? work.length - kDecodePositions : 0;
  if (work.decode) {
    prepare(executor, history, work.batch, cached, 0).bound.launch(stream);
    executor.finish();
  }
  const Step timed = prepare(executor, history, work.batch, work.decode ? 1 : work.length, cached);
  // A step advances the lengths. Decode goes on from there, and prefill starts again.
  const CudaGraph graph = stream.capture([&] {
    timed.bound.launch(stream);
    if (!work.decode) stream.zero(timed.lengths, timed.first_lengths.bytes());
  });
  const int replays = work.decode ? kDecodePositions : kReplaysPerSample;
  const auto rewind = [&] {
    stream.upload(timed.lengths, timed.first_lengths.data.get(), timed.first_lengths.bytes());
  };
  const auto replay = [&](int count) {
    for (int i = 0; i < count; ++i) stream.replay(graph);
  };

  for (int done = 0; done < kWarmUps; done += replays) {
    rewind();
    replay(replays);
  }
  std::vector<double> samples(kSamples);
  for (double& sample : samples) {
    rewind();
    sample = stream.time([&] { replay(replays); }) / replays;
  }
  Json result = {{"case", work.name},
                 {"microseconds", median(samples)},
                 {"program", timed.program.name},
                 {"launches", timed.program.launches.size()},
                 {"gpu", executor.device().gpu().name},
                 {"versions", fmt::format("NVRTC {}.{}", nvrtc().major, nvrtc().minor)}};
  if (each_launch) {
    const std::vector<double> times = time_launches(stream, timed, [&] {
      rewind();
      replay(replays - 1);
    });
    result["kernels"] = group_by_kernel(plan, timed.program, times);
  }
  executor.finish();
  return result;
}

void run(std::vector<std::string> arguments) {
  const bool each_launch = std::erase(arguments, "--launches") > 0;
  if (arguments.size() < 2) fail("usage: tinyfuse_time GRAPH CASE... [--launches]");
  std::vector<Case> cases(arguments.size() - 1);
  std::transform(arguments.begin() + 1, arguments.end(), cases.begin(), read_case);
  const Gpu gpu = find_gpu(0);
  std::map<int64_t, std::shared_ptr<LoadedPlan>> by_batch;
  for (const Case& work : cases) {
    std::shared_ptr<LoadedPlan>& loaded = by_batch[work.batch];
    if (!loaded) loaded = load(arguments[0], work.batch, gpu);
    std::cout << time_case(loaded, work, each_launch) << std::endl;
  }
}

}  // namespace
}  // namespace tinyfuse

int main(int argc, char** argv) try {
  tinyfuse::run({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
