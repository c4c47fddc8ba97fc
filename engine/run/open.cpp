// Loads a model onto its device. The weights are checked before anything slow begins.
#include "engine/run/open.h"

#include <future>

#include <algorithm>

#include "engine/load/build.h"
#include "engine/package/bundle.h"
#include "engine/package/plan_folder.h"
#include "engine/run/cpu_instance.h"
#include "engine/tune/check_launches.h"
#include "engine/weights/stream_weights.h"
#include "runtime/cuda/kernel_cache.h"
#include "runtime/cuda/nvrtc.h"
#include "support/error.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

Preload preload_for(const Plan& plan, const Workload& workload, const Gpu& gpu) {
  Preload preload;
  const auto add_role = [&](Role role, bool compile_now) {
    preload.roles.insert(role);
    for (int i = 0; compile_now && i < plan.programs.size(); ++i) {
      if (plan.programs[i].role == role) preload.programs.push_back(i);
    }
  };
  if (workload.score) add_role(Role::score, true);
  if (workload.encode) add_role(Role::encode, !workload.only_lists);
  if (workload.only_lists) preload.programs.push_back(program_for_lists(plan));
  if (workload.run || (workload.generate && plan.language_model && !has_cache(plan)))
    add_role(Role::forward, workload.run && !workload.run_sizes);
  if (workload.run_sizes) {
    Bindings sizes = *workload.run_sizes;
    sizes[kMultiprocessors] = gpu.multiprocessors;
    preload.programs.push_back(select_forward(plan, sizes).program);
  }
  if (!workload.generate || !has_cache(plan)) return preload;
  for (const Role role : {Role::prefill, Role::decode}) {
    add_role(role, !workload.prompt_tokens && !workload.batch);
    if (!workload.batch) continue;
    const Bindings sizes = fixed_sizes(plan.language_model.value(), role, *workload.batch);
    preload.programs.push_back(select_step(plan, role, sizes).program);
  }
  const auto add_step = [&](int64_t tokens) {
    const Bindings sizes = {{step::kBatch, 1}, {step::kTokens, tokens}};
    preload.programs.push_back(select_even_step(plan, std::nullopt, sizes, 0).program);
  };
  if (workload.prompt_tokens) {
    add_step(*workload.prompt_tokens);
    if (!workload.only_one_token) add_step(1);
  }
  if (!workload.guesses || workload.only_one_token) return preload;
  for (const int64_t rows : usual_chained_rows(plan.language_model.value())) {
    const int program = select_step(plan, Role::decode, {{step::kBatch, rows}}).program;
    if (chains_rows(plan, plan.programs[program])) preload.programs.push_back(program);
  }
  return preload;
}

void announce_rebuild(const Source& source, const Options& options) {
  const std::string why = source.name + ": its kernels are for another version of tinyfuse";
  with_error_context(why + ", and compiling them again needs NVRTC", nvrtc);
  options.note(why + ", so they are compiled again. `tinyfuse compile PLAN -o PLAN` saves that.");
}

std::unique_ptr<GpuInstance> open_on(const Gpu& gpu, const Source& source, const Options& options,
                                     const Workload& workload) {
  const CallersContext callers;
  // Creating the context takes as long as compiling the graph. LoadedPlan reports any failure.
  const std::future<Device> context = std::async(std::launch::async, [&] { return Device(gpu); });
  if (source.plan) require_runs_on(*source.plan, gpu);
  std::optional<Plan> saved = source.plan ? read_plan(source, options) : std::nullopt;
  if (source.plan && !saved) announce_rebuild(source, options);
  const PreparedWeights prepared = open_prepared_weights(source, !saved);
  const CubinSource cubins = saved ? saved_cubins(source.plan.value()) : build_cubins;
  CompileOptions chosen = compile_options(source, options, gpu);
  if (!source.plan) {
    chosen.scores = workload.score;
    chosen.finds_best = workload.finds_best;
    chosen.generates = workload.generate;
    chosen.forwards = workload.run;
    if (!workload.encode) chosen.task_result.reset();
  }
  Plan plan = saved ? std::move(*saved) : build(source, chosen, options).plan;
  Preload preload = preload_for(plan, workload, gpu);
  if (!workload.compiles_ahead) preload.programs.clear();
  const WeightSource weights = prepared(plan);
  const WeightStreamer streamer =
      source.origins.bundle ? nullptr : stream_weights(open_weights(source));
  return std::make_unique<GpuInstance>(
      std::make_shared<LoadedPlan>(std::move(plan), gpu, preload, weights, cubins, streamer),
      options.note);
}

std::unique_ptr<Instance> open_on_cpu(const Source& source, const Options& options,
                                      const std::string& why) {
  LeafSource weights = load_weights(source);
  const CompileOptions chosen = compile_options(source, options, std::nullopt);
  CpuGraphs graphs =
      with_error_context(source.name, [&] { return prepare_for_cpu(source.graph(), chosen); });
  if (!why.empty()) options.note("running on the CPU: " + why);
  const bool has_halves = narrowest_float(source.graph()) != DType::f32;
  if (options.dtype && (options.dtype != DType::f32 || has_halves)) {
    options.note(phrase("[[dtype={}]] applies to a GPU; the CPU keeps the graph's own types",
                        name_of(*options.dtype)));
  }
  if (chosen.schedule != DecodeMode::automatic)
    options.note(phrase("[[schedule]] applies to a GPU"));
  if (!options.tiles.empty()) options.note(phrase("[[tile]] applies to a GPU"));
  if (chosen.quantize)
    options.note(phrase("[[quantize]] applies to a GPU; the CPU keeps the weights as they are"));
  for (const std::string& note : graphs.notes) options.note(note);
  return std::make_unique<CpuInstance>(std::move(graphs), std::move(weights));
}

GpuChoice choose_or_advise(const Source& source, const Options& options) {
  try {
    GpuChoice choice = choose_gpu(options, source.plan.has_value());
    if (choice.gpu && !source.plan) nvrtc();  // a missing NVRTC fails before any download
    return choice;
  } catch (const Error& error) {
    const std::string plan = source.plan ? source.name + " is compiled for a GPU: " : "";
    std::string_view cause = error.what();
    if (cause.ends_with('.')) cause.remove_suffix(1);
    fail("{}{}. Give [[device=cpu]]{} to run on the CPU.", plan, cause,
         source.origins.bundle ? phrase(", and the checkpoint as [[weights]],") : "");
  }
}

}  // namespace

std::unique_ptr<Instance> open_model(const Source& source, const Options& options,
                                     const Workload& workload) {
  const GpuChoice choice = choose_or_advise(source, options);
  if (choice.gpu) return open_on(*choice.gpu, source, options, workload);
  return open_on_cpu(source, options, choice.why_not);
}

// The first replica has downloaded and compiled for them all, so their loading notes are dropped.
std::vector<std::unique_ptr<Instance>> open_replicas(const Source& source, const Options& options,
                                                     const Workload& workload) {
  const std::vector<int> ordinals = ordinals_of(options);
  std::vector<std::unique_ptr<Instance>> replicas(ordinals.size() - 1);
  const auto are_open = std::make_shared<bool>(false);
  parallel_for(replicas.size(), [&](size_t i) {
    Options own = options;
    own.ordinal = ordinals[i + 1];
    own.note = [are_open, note = options.note](const std::string& text) {
      if (*are_open) note(text);
    };
    replicas[i] = open_model(for_device(source, own), own, workload);
  });
  *are_open = true;
  return replicas;
}

void note_if_uncached(const Instance& language_model, const Options& options) {
  const std::string& obstacle = language_model.language_model().cache_obstacle;
  if (!obstacle.empty())
    options.note("there is no KV cache, so each token recomputes all before it: " + obstacle);
}

}  // namespace tinyfuse
