// tinyfuse_time GRAPH CASE... [OPTIONS] [--launches] [--tune] [--brief] [--repeats N] [--wait]:
// tinyfuse's side of bench/run.py and sweep.py. A case is decode-BATCHxCONTEXT, or prefill-, score-
// or forward-BATCHxTOKENS, and then any sampling, as in decode-1x256,temperature=0.7,top_p=0.9. The
// cases share one plan, and each gives a line of JSON. The weights are random, unless GRAPH is a
// checkpoint's folder. OPTIONS are in arguments.h, and --wait in contender.py, whose request names
// a case.
// --launches times each launch or stage too, --tune first tunes the tiles, --brief takes few
// samples, and --repeats puts that many forward calls in one CUDA graph.
#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "bench/arguments.h"
#include "engine/load/build.h"
#include "engine/tune/timer.h"
#include "engine/tune/tune.h"
#include "engine/weights/random.h"
#include "engine/weights/weights.h"
#include "ir/plan/select_program.h"
#include "runtime/cuda/kernel_cache.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/stepper.h"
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
};

void read_setting(std::istream& text, Sampling& to) {
  std::string name;
  std::getline(text, name, '=');
  if (name == "top_k") {
    text >> to.top_k;
    return;
  }
  const std::map<std::string, float*> numbers = {{"temperature", &to.temperature},
                                                 {"top_p", &to.top_p},
                                                 {"min_p", &to.min_p},
                                                 {"repetition_penalty", &to.repetition_penalty}};
  if (!numbers.contains(name)) fail("\"{}\" is no setting of sampling", name);
  text >> *numbers.at(name);
}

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
  Sampling sampling{.seed = 1};
  while (shape.good() && shape.get() == ',') read_setting(shape, sampling);
  const bool parsed = role != roles.end() && !shape.fail() && shape.eof() && times == 'x';
  if (!parsed || batch < 1 || length <= (role->second == Role::decode ? kDecodePositions : 0)) {
    fail(
        "\"{}\" is not a case. Write decode-BATCHxCONTEXT, with a context above {}, "
        "or prefill-, score- or forward-BATCHxTOKENS.",
        name, kDecodePositions);
  }
  return {name, role->second, batch, length, sampling};
}

Selection select(const Plan& plan, const Case& work) {
  const bool decodes = work.role == Role::decode;
  const int64_t tokens = decodes ? 1 : work.length;
  const Bindings known = {
      {step::kBatch, work.batch}, {step::kTokens, tokens}, {"rows", work.batch * tokens}};
  Bindings dims;
  for (const Declared& input : plan.inputs) {
    for (const auto& [name, symbol] : variables_of(element_count(input.type.shape))) {
      if (!known.contains(name)) fail("a case cannot set the size {}", name);
      dims[name] = known.at(name);
    }
  }
  Selection call = select_call(plan, work.role, dims);
  if (decodes) {
    call.sizes[step::kContext] = bound_context(plan.language_model.value(), work.length);
    call.sizes[step::kPoolPages] = call.sizes[step::kWindowPoolPages] =
        work.batch * pages_for(work.length);
  }
  return call;
}

// The plan that `run`, `score` or `generate --max-batch` would use.
std::shared_ptr<LoadedPlan> load(const Source& source, const CompileOptions& chosen, const Gpu& gpu,
                                 const std::vector<Case>& cases) {
  Plan plan = build(source, chosen).plan;
  Preload preload;
  for (const Case& work : cases) {
    if (samples(work.role) && !has_cache(plan))
      fail("{} is not a language model with a KV cache", source.name);
    preload.roles.insert(work.role);
    preload.programs.push_back(select(plan, work).program);
  }
  const WeightSource weights = prepare_weights(plan, open_weights(source));
  auto loaded = std::make_shared<LoadedPlan>(std::move(plan), gpu, preload, weights, build_cubins);
  for (const int program : preload.programs)
    loaded->functions_for(loaded->plan().programs[program]);
  return loaded;
}

// A card draws less power on zeros, and so may run faster.
void fill_cache(Executor& executor, const Selection& call) {
  constexpr int64_t kPattern = 1 << 16;
  const Stream& stream = executor.stream();
  for (const Buffer& cache : executor.plan().programs[call.program].buffers) {
    if (cache.storage != Storage::state) continue;
    const cuda::Address start = executor.state(cache, call.sizes);
    const size_t bytes = evaluate(byte_count(cache.type), call.sizes);
    const Tensor pattern = random_floats(cache.name, cache.type.dtype, {kPattern}, 0, 1);
    stream.upload(start, pattern.data.get(), std::min<size_t>(pattern.bytes(), bytes));
    stream.synchronize();
    for (size_t filled = pattern.bytes(); filled < bytes; filled *= 2)
      stream.copy(start + filled, start, std::min(filled, bytes - filled));
  }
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
  bool brief = false;
  int repeats = 1;
};

// Reports, and gives the case that is to be timed next, if any.
std::optional<Case> await_turn(const Json& report) {
  std::cout << report << std::endl;
  std::string line;
  return std::getline(std::cin, line) ? std::optional(read_case(line)) : std::nullopt;
}

Json time_case(Json result, Executor& executor, const Graph& graph, const Case& work,
               const Manner& manner) {
  const Plan& plan = executor.plan();
  const Selection selection = select(plan, work);
  if (work.role == Role::decode) fill_cache(executor, selection);
  const TimedCall call =
      prepare_call(executor, graph, selection, {work.sampling, work.length, manner.repeats});
  result["case"] = work.name;
  result["program"] = call.program.name;
  result["launches"] = call.program.launches.size();
  result["microseconds"] =
      median_microseconds(executor.stream(), call, manner.brief ? 0.04 : kSamplingSeconds);
  if (manner.each_launch && call.program.schedule == DecodeMode::persistent) {
    const Launch& launch = call.program.launches[0];
    result["stages"] = group_by_kernel(plan.kernels[launch.kernel].bodies, launch.stages,
                                       time_stages(executor.stream(), call));
  } else if (manner.each_launch) {
    result["kernels"] = group_by_kernel(plan.kernels, call.program.launches,
                                        time_launches(executor.stream(), call));
  }
  executor.finish();
  return result;
}

void time_cases(const Source& source, Options options, const std::vector<Case>& cases,
                const Manner& manner) {
  const Gpu gpu = find_gpu(0);
  options = with_capacity_for(options, source, std::ranges::max(cases, {}, &Case::batch).batch,
                              std::ranges::max(cases, {}, &Case::length).length);
  CompileOptions chosen = compile_options(source, options, gpu);
  chosen.finds_best = false;  // as `score` has it
  Json about = {{"gpu", gpu.name},
                {"versions", fmt::format("NVRTC {}.{}", nvrtc().major, nvrtc().minor)}};
  std::optional<Case> next;
  if (manner.tune) {
    // Tuning needs the GPU to itself.
    if (manner.wait) next = await_turn(about);
    if (manner.wait && !next) return;
    const auto start = std::chrono::steady_clock::now();
    chosen.tiles.tuned = winners_of(tune(source, chosen, gpu, options));
    about["tuning_seconds"] =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  Executor executor(load(source, chosen, gpu, cases));
  const auto time = [&](const Case& work) {
    return time_case(about, executor, source.graph(), work, manner);
  };
  if (manner.wait) {
    for (next = next ? next : await_turn(about); next;) next = await_turn(time(*next));
  } else {
    for (const Case& work : cases) std::cout << time(work) << std::endl;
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
  const Manner manner{take("--launches"), take("--wait"), take("--tune"), take("--brief"),
                      take_repeats(arguments)};
  Options options = take_options(arguments);
  if (arguments.size() < 2) {
    fail(
        "usage: tinyfuse_time GRAPH CASE... [OPTIONS] [--launches] [--tune] [--brief] "
        "[--repeats N] [--wait]");
  }
  if (!std::filesystem::is_directory(arguments[0])) options.weights = "random";
  std::vector<Case> cases(arguments.size() - 1);
  std::transform(arguments.begin() + 1, arguments.end(), cases.begin(), read_case);
  time_cases(resolve_source(arguments[0], options), options, cases, manner);
}

}  // namespace
}  // namespace tinyfuse

int main(int argc, char** argv) { return tinyfuse::run_program(argc, argv, tinyfuse::run); }
