// tinyfuse_time GRAPH CASE... [OPTIONS] [--sample] [--launches] [--tune] [--repeats N] [--wait]:
// tinyfuse's side of bench/run.py. A case is decode-BATCHxCONTEXT, or prefill-, score- or
// forward-BATCHxTOKENS, with random weights and inputs, and gives one line of JSON. OPTIONS are in
// arguments.h, and --wait in contender.py.
// --sample draws tokens with top-k 50 and top-p 0.95, --launches times each launch or stage too,
// and --repeats puts that many forward calls in one CUDA graph.
#include <algorithm>
#include <chrono>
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
#include "engine/tune.h"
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
  int repeats = 1;
};

Case read_case(const std::string& name) {
  std::map<std::string, Role> roles;
  for (const Role each : {Role::decode, Role::prefill, Role::score, Role::forward})
    roles.emplace(name_of(each), each);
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
        "or prefill-, score- or forward-BATCHxTOKENS.",
        name, kDecodePositions);
  }
  return {name, role->second, batch, length};
}

// The plan that `run`, `score` or `generate --max-batch` would use.
std::shared_ptr<LoadedPlan> load(const Source& source, const CompileOptions& chosen, const Gpu& gpu,
                                 Role role) {
  Plan plan = build(source, chosen).plan;
  Preload preload{.roles = {role}};
  if (is_step(role)) {
    if (!has_cache(plan)) fail("{} is not a language model with a KV cache", source.name);
    preload.roles = {Role::prefill, Role::decode};
  }
  return std::make_shared<LoadedPlan>(std::move(plan), gpu, preload, open_weights(source),
                                      build_cubins);
}

TimedCall forward_call(Executor& executor, const Graph& graph, const Case& work) {
  const Plan& plan = executor.plan();
  Bindings sizes = {{"batch", work.batch}, {"tokens", work.length}};
  if (work.batch * work.length > 1) check_symbol_names(plan, sizes);
  sizes[scoring::kScored] = work.length;
  const Selection selection = select_forward(plan, executor.complete(sizes), work.role);
  const Program& program = plan.programs[selection.program];
  Tensors inputs = random_inputs(graph, selection.sizes);
  if (work.role == Role::score) inputs[scoring::kTargets] = random_targets(plan, sizes);
  TimedCall call{program, executor.bind(program, selection.sizes,
                                        executor.stage(program, selection.sizes, inputs))};
  executor.finish();
  call.steps = work.repeats;
  call.graph = executor.stream().capture([&] {
    for (int i = 0; i < work.repeats; ++i) call.bound.launch(executor.stream());
  });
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
  bool tune = false;
};

// Reports that this process is ready, and says whether it is to go on.
bool await_turn(const Json& result) {
  std::cout << result << std::endl;
  std::string line;
  return static_cast<bool>(std::getline(std::cin, line));
}

void add_times(Json& result, Executor& executor, const TimedCall& call, bool each_launch) {
  const Plan& plan = executor.plan();
  result["program"] = call.program.name;
  result["launches"] = call.program.launches.size();
  result["microseconds"] = median_microseconds(executor.stream(), call);
  if (each_launch && call.program.schedule == Schedule::persistent) {
    const Launch& launch = call.program.launches[0];
    result["stages"] = group_by_kernel(plan.kernels[launch.kernel].bodies, launch.stages,
                                       time_stages(executor.stream(), call, executor.complete({})));
  } else if (each_launch) {
    result["kernels"] = group_by_kernel(plan.kernels, call.program.launches,
                                        time_launches(executor.stream(), call));
  }
  executor.finish();
}

void time_case(const Source& source, const Options& options, const Case& work,
               const Manner& manner) {
  const Gpu gpu = find_gpu(0);
  CompileOptions chosen = compile_options(source, with_room_for(options, source, work.batch), gpu);
  Json result = {{"case", work.name},
                 {"gpu", gpu.name},
                 {"versions", fmt::format("NVRTC {}.{}", nvrtc().major, nvrtc().minor)}};
  if (manner.tune) {
    // Tuning needs the GPU to itself.
    if (manner.wait && !await_turn(result)) return;
    const auto start = std::chrono::steady_clock::now();
    chosen.tiles.tuned = winners_of(tune(source, chosen, gpu, options));
    result["tuning_seconds"] =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  Executor executor(load(source, chosen, gpu, work.role));
  const std::optional<LanguageModel>& model = executor.plan().language_model;
  const int64_t capacity = model ? model->capacity : work.length;
  if (work.length > capacity) fail("{}: the context holds {} tokens", work.name, capacity);
  const SharedWords history(executor.device(), work.batch * (capacity + 1));
  const TimedCall call = is_step(work.role) ? step_call(executor, history, work)
                                            : forward_call(executor, source.graph(), work);
  if (manner.wait && !manner.tune && !await_turn(result)) return;
  add_times(result, executor, call, manner.each_launch);
  if (manner.wait) {
    await_turn(result);
  } else {
    std::cout << result << std::endl;
  }
}

int take_repeats(std::vector<std::string>& arguments) {
  const auto option = std::ranges::find(arguments, "--repeats");
  if (option == arguments.end()) return 1;
  int repeats = 0;
  if (option + 1 != arguments.end()) std::istringstream(option[1]) >> repeats;
  if (repeats < 1) fail("--repeats takes a count");
  arguments.erase(option, option + 2);
  return repeats;
}

void run(std::vector<std::string> arguments) {
  const auto take = [&](const char* flag) { return std::erase(arguments, flag) > 0; };
  const Manner manner{take("--launches"), take("--wait"), take("--tune")};
  const bool samples = take("--sample");
  const int repeats = take_repeats(arguments);
  Options options = take_options(arguments);
  options.weights = "random";
  if (arguments.size() < 2) {
    fail(
        "usage: tinyfuse_time GRAPH CASE... [OPTIONS] [--sample] [--launches] [--tune] "
        "[--repeats N] [--wait]");
  }
  std::vector<Case> cases(arguments.size() - 1);
  std::transform(arguments.begin() + 1, arguments.end(), cases.begin(), read_case);
  const Source source = resolve_source(arguments[0], options);
  for (Case& work : cases) {
    if (samples) work.sampling = {.temperature = 1, .top_p = 0.95F, .top_k = 50, .seed = 1};
    work.repeats = repeats;
    time_case(source, options, work, manner);
  }
}

}  // namespace
}  // namespace tinyfuse

int main(int argc, char** argv) { return tinyfuse::run_program(argc, argv, tinyfuse::run); }
