// tinyfuse_time GRAPH CASE... [OPTIONS] [--sample] [--launches] [--wait]: tinyfuse's side of
// bench/run.py. A case is decode-BATCHxCONTEXT, prefill-BATCHxTOKENS or forward-BATCHxTOKENS, with
// random weights and inputs, and gives one line of JSON. OPTIONS are in arguments.h, and --wait in
// contender.py.
// --sample draws tokens with top-k 50 and top-p 0.95, and --launches times each launch or stage
// too.
#include <algorithm>
#include <cstring>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <sstream>

#include "bench/arguments.h"
#include "bench/timer.h"
#include "engine/build.h"
#include "engine/model.h"
#include "engine/random.h"
#include "engine/weights.h"
#include "ir/select_program.h"
#include "runtime/executor.h"
#include "runtime/kernel_cache.h"
#include "runtime/nvrtc.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kDecodePositions = 16;  // a sample of decode is these, up to the end of the context

struct Case {
  std::string name;
  Role role = Role::forward;
  int64_t batch = 0;
  int64_t length = 0;
  Sampling sampling;
};

Case read_case(const std::string& name) {
  const std::map<std::string, Role> roles = {
      {"decode", Role::decode}, {"prefill", Role::prefill}, {"forward", Role::forward}};
  const auto role = roles.find(name.substr(0, name.find('-')));
  std::istringstream shape(name.substr(name.find('-') + 1));
  int64_t batch = 0;
  int64_t length = 0;
  char times = 0;
  shape >> batch >> times >> length;
  const bool parsed = role != roles.end() && !shape.fail() && shape.eof() && times == 'x';
  if (!parsed || batch < 1 || length <= (role->second == Role::decode ? kDecodePositions : 0)) {
    fail(
        "\"{}\" is not a case. Write decode-BATCHxCONTEXT, with a context above {}, "
        "prefill-BATCHxTOKENS or forward-BATCHxTOKENS.",
        name, kDecodePositions);
  }
  return {name, role->second, batch, length};
}

// The plan that `run`, or `generate --max-batch`, would use.
std::shared_ptr<LoadedPlan> load(const Source& source, const Options& options, const Case& work) {
  const Gpu gpu = find_gpu(0);
  Plan plan = build(source, with_room_for(options, source, work.batch), gpu).plan;
  Preload preload{.roles = {Role::forward}};
  if (work.role != Role::forward) {
    if (!has_cache(plan)) fail("{} is not a language model with a KV cache", source.name);
    preload.roles = {Role::prefill, Role::decode};
  }
  return std::make_shared<LoadedPlan>(std::move(plan), gpu, preload, open_weights(source),
                                      build_cubins);
}

TimedCall forward_call(Executor& executor, const Graph& graph, const Case& work) {
  const Plan& plan = executor.plan();
  const Bindings sizes = {{"batch", work.batch}, {"tokens", work.length}};
  check_symbol_names(plan, sizes);
  const Selection selection = select_forward(plan, executor.complete(sizes));
  const Program& program = plan.programs[selection.program];
  const Tensors inputs = random_inputs(graph, selection.sizes);
  TimedCall call{program, executor.bind(program, selection.sizes,
                                        executor.stage(program, selection.sizes, inputs))};
  executor.finish();
  call.graph = executor.stream().capture([&] { call.bound.launch(executor.stream()); });
  return call;
}

// One step, with its inputs on the GPU. It lasts until the executor's next one.
struct Step {
  const Program& program;
  BoundProgram bound;
  cuda::Address lengths;
  Tensor first_lengths;
};

// Random tokens, onto rows that hold `length` tokens.
Step prepare(Executor& executor, const SharedWords& history, const Case& work, int64_t tokens,
             int64_t length) {
  const int64_t batch = work.batch;
  const Plan& plan = executor.plan();
  const Selection selection = select_step(
      plan, executor.complete({{step::kBatch, batch}, {step::kTokens, tokens}}), length);
  const Program& program = plan.programs[selection.program];

  std::mt19937 random;
  std::vector<int32_t> ids(batch * tokens);
  for (int32_t& id : ids)
    id = static_cast<int32_t>(random() % plan.language_model.value().vocabulary);
  Tensors inputs = step_inputs(make_ids(ids, {batch, tokens}), length);
  const std::vector<Sampling> settings(batch, work.sampling);
  const Tensor& sampling = inputs[step::kSampling] =
      Tensor::zeros(DType::i32, {batch, kSamplingWords});
  std::memcpy(sampling.data.get(), settings.data(), sampling.bytes());

  // As in generation, a token goes to host memory and to where the next decode step reads it.
  CallAddresses call = executor.stage(program, selection.sizes, inputs);
  call.outputs[step::kHistory] = history.address();
  if (tokens == 1) call.outputs[step::kNext] = call.inputs.at(step::kIds);
  Step prepared{program, executor.bind(program, selection.sizes, call),
                call.inputs.at(step::kLengths), inputs.at(step::kLengths)};
  executor.finish();
  return prepared;
}

TimedCall step_call(Executor& executor, const SharedWords& history, const Case& work) {
  const Stream& stream = executor.stream();
  const bool decode = work.role == Role::decode;
  const int64_t cached = decode ? work.length - kDecodePositions : 0;
  if (decode) {
    prepare(executor, history, work, cached, 0).bound.launch(stream);
    executor.finish();
  }
  Step timed = prepare(executor, history, work, decode ? 1 : work.length, cached);
  // A step advances the lengths. Decode goes on from there, and prefill starts again.
  const bool is_persistent = timed.program.schedule == Schedule::persistent;
  const int steps = is_persistent ? kDecodePositions : 1;
  const CudaGraph graph = stream.capture([&] {
    is_persistent ? timed.bound.launch_steps(stream, steps) : timed.bound.launch(stream);
    if (!decode) stream.zero(timed.lengths, timed.first_lengths.bytes());
  });
  return {timed.program,
          std::move(timed.bound),
          graph,
          decode ? kDecodePositions / steps : kReplaysPerSample,
          steps,
          [&stream, lengths = timed.lengths, first = timed.first_lengths] {
            stream.upload(lengths, first.data.get(), first.bytes());
          }};
}

Json group_by_kernel(const std::vector<KernelCode>& codes, const std::vector<Launch>& launches,
                     const std::vector<double>& times) {
  Json kernels = Json::array();
  std::map<int, size_t> places;
  for (size_t i = 0; i < times.size(); ++i) {
    const int index = launches[i].kernel;
    if (places.emplace(index, kernels.size()).second) {
      const KernelCode& kernel = codes[index];
      kernels.push_back({{"name", kernel.name}, {"schedule", kernel.schedule}});
    }
    kernels[places[index]]["microseconds"].push_back(times[i]);
  }
  return kernels;
}

struct Manner {
  bool each_launch = false;
  bool wait = false;
};

void time_case(const Source& source, const std::shared_ptr<LoadedPlan>& loaded, const Case& work,
               const Manner& manner) {
  const Plan& plan = loaded->plan();
  const int64_t capacity = plan.language_model ? plan.language_model->capacity : work.length;
  if (work.length > capacity) fail("{}: the context holds {} tokens", work.name, capacity);
  const SharedWords history(loaded->device(), work.batch * (capacity + 1));
  Executor executor(loaded);
  const TimedCall call = work.role == Role::forward ? forward_call(executor, source.graph(), work)
                                                    : step_call(executor, history, work);
  Json result = {{"case", work.name},
                 {"program", call.program.name},
                 {"launches", call.program.launches.size()},
                 {"gpu", executor.device().gpu().name},
                 {"versions", fmt::format("NVRTC {}.{}", nvrtc().major, nvrtc().minor)}};
  std::string line;
  if (manner.wait) {
    std::cout << result << std::endl;
    if (!std::getline(std::cin, line)) return;
  }
  result["microseconds"] = median_microseconds(executor.stream(), call);
  if (manner.each_launch && call.program.schedule == Schedule::persistent) {
    const Launch& launch = call.program.launches[0];
    result["stages"] = group_by_kernel(plan.kernels[launch.kernel].bodies, launch.stages,
                                       time_stages(executor.stream(), call, executor.complete({})));
  } else if (manner.each_launch) {
    result["kernels"] = group_by_kernel(plan.kernels, call.program.launches,
                                        time_launches(executor.stream(), call));
  }
  executor.finish();
  std::cout << result << std::endl;
  if (manner.wait) std::getline(std::cin, line);
}

void run(std::vector<std::string> arguments) {
  const Manner manner{std::erase(arguments, "--launches") > 0, std::erase(arguments, "--wait") > 0};
  const bool samples = std::erase(arguments, "--sample") > 0;
  Options options = take_options(arguments);
  options.weights = "random";
  if (arguments.size() < 2) {
    fail("usage: tinyfuse_time GRAPH CASE... [OPTIONS] [--sample] [--launches] [--wait]");
  }
  std::vector<Case> cases(arguments.size() - 1);
  std::transform(arguments.begin() + 1, arguments.end(), cases.begin(), read_case);
  for (Case& work : cases) {
    if (samples) work.sampling = {.temperature = 1, .top_p = 0.95F, .top_k = 50, .seed = 1};
  }
  const Source source = resolve_source(arguments[0], options);
  std::map<std::pair<int64_t, bool>, std::shared_ptr<LoadedPlan>> plans;
  for (const Case& work : cases) {
    std::shared_ptr<LoadedPlan>& loaded = plans[{work.batch, work.role == Role::forward}];
    if (!loaded) loaded = load(source, options, work);
    time_case(source, loaded, work, manner);
  }
}

}  // namespace
}  // namespace tinyfuse

int main(int argc, char** argv) { return tinyfuse::run_program(argc, argv, tinyfuse::run); }
