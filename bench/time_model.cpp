// tinyfuse_time GRAPH CASE... [OPTIONS] [--sample] [--penalise] [--launches] [--tune] [--repeats N]
// [--wait]: tinyfuse's side of bench/run.py. A case is decode-BATCHxCONTEXT, or prefill-, score- or
// forward-BATCHxTOKENS, with random weights and inputs, and gives one line of JSON. OPTIONS are in
// arguments.h, and --wait in contender.py.
// --sample draws tokens with top-k 50 and top-p 0.95, --penalise adds a repetition penalty,
// --launches times each launch or stage too, --tune first tunes the tiles, and --repeats puts that
// many forward calls in one CUDA graph.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "bench/arguments.h"
#include "engine/load/build.h"
#include "engine/tune/timer.h"
#include "engine/tune/tune.h"
#include "engine/weights/weights.h"
#include "ir/plan/select_program.h"
#include "runtime/cuda/kernel_cache.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/executor.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using Json = nlohmann::ordered_json;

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
  if (samples(role)) {
    if (!has_cache(plan)) fail("{} is not a language model with a KV cache", source.name);
    preload.roles = {Role::prefill, Role::decode};
  }
  const WeightSource weights = prepare_weights(plan, open_weights(source));
  return std::make_shared<LoadedPlan>(std::move(plan), gpu, preload, weights, build_cubins);
}

TimedCall prepare(Executor& executor, const Graph& graph, const Case& work) {
  const Plan& plan = executor.plan();
  const CallManner manner{work.sampling, work.length, work.repeats};
  const auto of_tokens = [&](Role role, int64_t tokens) {
    const Bindings known = {
        {step::kBatch, work.batch}, {step::kTokens, tokens}, {"rows", work.batch * tokens}};
    Bindings dims;
    for (const Declared& input : plan.inputs) {
      for (const auto& [name, symbol] : variables_of(element_count(input.type.shape))) {
        if (!known.contains(name)) fail("a case cannot set the size {}", name);
        dims[name] = known.at(name);
      }
    }
    return prepare_call(executor, graph, select_call(plan, role, dims), manner);
  };
  if (work.role != Role::decode) return of_tokens(work.role, work.length);
  const TimedCall prompt =
      of_tokens(Role::prefill, std::max<int64_t>(work.length - kDecodePositions, 2));
  executor.stream().replay(prompt.graph);
  executor.finish();
  return of_tokens(Role::decode, 1);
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
  if (each_launch && call.program.schedule == DecodeMode::persistent) {
    const Launch& launch = call.program.launches[0];
    result["stages"] = group_by_kernel(plan.kernels[launch.kernel].bodies, launch.stages,
                                       time_stages(executor.stream(), call));
  } else if (each_launch) {
    result["kernels"] = group_by_kernel(plan.kernels, call.program.launches,
                                        time_launches(executor.stream(), call));
  }
  executor.finish();
}

void time_case(const Source& source, const Options& options, const Case& work,
               const Manner& manner) {
  const Gpu gpu = find_gpu(0);
  CompileOptions chosen =
      compile_options(source, with_capacity_for(options, source, work.batch), gpu);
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
  const TimedCall call = prepare(executor, source.graph(), work);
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
  const bool penalises = take("--penalise");
  const int repeats = take_repeats(arguments);
  Options options = take_options(arguments);
  options.weights = "random";
  if (arguments.size() < 2) {
    fail(
        "usage: tinyfuse_time GRAPH CASE... [OPTIONS] [--sample] [--penalise] [--launches] "
        "[--tune] [--repeats N] [--wait]");
  }
  std::vector<Case> cases(arguments.size() - 1);
  std::transform(arguments.begin() + 1, arguments.end(), cases.begin(), read_case);
  const Source source = resolve_source(arguments[0], options);
  for (Case& work : cases) {
    if (samples) work.sampling = {.temperature = 1, .top_p = 0.95F, .top_k = 50, .seed = 1};
    if (penalises) work.sampling.repetition_penalty = 1.2F;
    work.repeats = repeats;
    time_case(source, options, work, manner);
  }
}

}  // namespace
}  // namespace tinyfuse

int main(int argc, char** argv) { return tinyfuse::run_program(argc, argv, tinyfuse::run); }
