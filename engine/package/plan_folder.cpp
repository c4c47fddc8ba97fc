// Writes and reads a plan folder: a plan for each architecture, with one graph and set of weights.
#include "engine/package/plan_folder.h"

#include <algorithm>
#include <numeric>

#include "engine/load/build.h"
#include "engine/load/encodings.h"
#include "engine/load/special_tokens.h"
#include "engine/load/task_settings.h"
#include "engine/package/bundle.h"
#include "ir/plan/plan_json.h"
#include "ir/plan/select_program.h"
#include "runtime/cuda/kernel_cache.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/io/text_file.h"
#include "support/json.h"

namespace tinyfuse {
namespace {

namespace fs = std::filesystem;
using namespace plan_file;

std::string kernel_file(const Manifest& manifest, const KernelCode& kernel,
                        std::string_view extension) {
  return target_file(manifest, fmt::format("kernels/{}.{}", kernel.name, extension));
}

// Replacing a folder deletes all that is in it, so every file there must be an earlier plan's.
void check_replaceable(const Path& folder) {
  if (!fs::exists(folder)) return;
  if (!fs::is_directory(folder)) fail("{}: it is a file, and a plan is a folder", folder.string());
  std::set<std::string> owned;
  if (is_plan_folder(folder)) {
    try {
      owned = entries_of_plan(folder);
    } catch (const Error&) {
      fail(
          "{}: its {} is missing, damaged or of a newer format, so no file there is known to be "
          "part of a plan. Give [[output]] a new or empty folder.",
          folder.string(), kManifest);
    }
  }
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder).string();
    if (owned.contains(name)) continue;
    fail(
        "{}: the folder holds {}, which is not known to be part of a plan. Give [[output]] a new "
        "or empty folder.",
        folder.string(), name);
  }
}

bool lies_within(const Location& location, const Path& folder) {
  std::error_code absent;
  return !location.repo && (fs::equivalent(location.path, folder, absent) ||
                            fs::equivalent(location.path.parent_path(), folder, absent));
}

std::vector<CompileOptions> choose_targets(const Source& source, const Options& options,
                                           const std::vector<std::string>& architectures,
                                           const std::optional<Gpu>& gpu) {
  std::vector<std::optional<std::string>> wanted(architectures.begin(), architectures.end());
  if (wanted.empty() && source.plan) {
    for (const CompileOptions& each : source.plan->targets) wanted.emplace_back(each.target.arch());
  }
  if (wanted.empty()) wanted.emplace_back();
  std::vector<CompileOptions> targets;
  for (const std::optional<std::string>& arch : wanted) {
    Source of_target = source;
    Options for_target = options;
    for_target.arch = arch;
    if (source.plan) of_target.plan->options = target_for(*source.plan, arch.value());
    const bool is_gpus = gpu && (!arch || runs_on(make_target(*arch), *gpu));
    CompileOptions chosen = is_gpus ? compile_options(of_target, for_target, gpu)
                                    : compile_options(of_target, for_target);
    if (std::ranges::count(targets, chosen.target, &CompileOptions::target) == 0)
      targets.push_back(std::move(chosen));
  }
  if (source.plan && targets.size() < source.plan->targets.size())
    options.note(phrase("the new plan has only the architectures that [[arch]] names"));
  return targets;
}

// The target that a load on this GPU would take gets the winners.
std::vector<TunedKernel> tune_for(const Gpu& gpu, const Source& source, const Options& options,
                                  std::vector<CompileOptions>& targets) {
  CompileOptions& chosen = targets[best_target(targets, gpu)];
  require_runs_on(chosen.target, gpu);
  if (targets.size() > 1)
    options.note(fmt::format("only {} is tuned, since this GPU runs that", chosen.target.arch()));
  std::vector<TunedKernel> tuned = tune(source, chosen, gpu, options);
  chosen.tiles.tuned = winners_of(tuned);
  return tuned;
}

// It is read, so that all its files are sound, and at hand later. A model with a task may be wanted
// only for `run`, so it does without one that cannot be read.
std::optional<Location> sound_tokenizer(const Source& source, const Options& options) {
  const bool is_language = is_language_model(source.graph());
  if (!is_language && !source.loaded.task) return std::nullopt;
  try {
    std::optional<Location> tokenizer = find_tokenizer(source.origins);
    if (tokenizer) find_special_tokens(source, read_tokenizer(*tokenizer));
    return tokenizer;
  } catch (const Error& error) {
    if (is_language || source.origins.tokenizer) throw;
    options.note(fmt::format("the plan takes only token ids: {}", error.what()));
    return std::nullopt;
  }
}

void add_plan(const Manifest& manifest, const Plan& plan, Files& files) {
  const std::string& text = files[target_file(manifest, kPlan)] = plan_to_json(plan);
  if (text.size() > kLargestJsonFile) {
    fail("{}: its {} would be over the limit of {} MiB. Run the model without a plan.",
         manifest.folder.string(), kPlan, kLargestJsonFile >> 20);
  }
  std::vector<int> kernels(plan.kernels.size());
  std::iota(kernels.begin(), kernels.end(), 0);
  const std::vector<std::string> cubins = build_cubins(plan, kernels);
  for (const int kernel : kernels) {
    files[kernel_file(manifest, plan.kernels[kernel], "cu")] = plan.kernels[kernel].source;
    files[kernel_file(manifest, plan.kernels[kernel], "cubin")] = cubins[kernel];
  }
}

// Callers go by the graph and the manifest, and the runtime by the plan.
bool is_made_from(const Source& source, const Plan& plan) {
  const Graph& graph = source.graph();
  std::map<std::string, TensorType> weights = weight_types(graph, encodings_of(source));
  for (const Node& node : plan.weights.nodes) {
    if (node.op == Op::weight && weights[node.name] != node.type) return false;
  }
  if (plan.target != source.plan.value().options.target ||
      plan.language_model.has_value() != is_language_model(graph))
    return false;
  if (!plan.language_model) return true;
  const LanguageModel& saved = *plan.language_model;
  const LanguageModel limits = limits_of(source, {});
  return saved.vocabulary == limits.vocabulary && saved.capacity == limits.capacity &&
         saved.max_batch == limits.max_batch;
}

}  // namespace

WrittenPlan compile_to_folder(const Source& source, const Options& options, const Path& folder,
                              const PlanRequest& request) {
  check_replaceable(folder);
  const std::optional<Gpu> gpu =
      request.tunes ? std::optional(require_gpu(options, phrase("[[tune]]"))) : std::nullopt;
  WrittenPlan written{.is_bundle = request.bundles || (source.plan && source.plan->origins.bundle)};
  const bool has_weights = !nodes_of(source.graph(), Op::weight).empty();
  // This checks the weights, even if the plan is only to name them.
  const PreparedWeights prepared = written.is_bundle || (has_weights && source.origins.weights)
                                       ? open_prepared_weights(source)
                                       : nullptr;
  // Only now, since the weights may decide the dtype.
  Manifest manifest{folder, source.text,
                    choose_targets(source, options, request.architectures, gpu)};
  const std::optional<Location> tokenizer = sound_tokenizer(source, options);
  if (const std::string why = why_texts_are_refused(source.text);
      source.loaded.task && !why.empty())
    options.note("the plan will refuse texts: " + why);

  Files files;
  if (written.is_bundle) {
    files = text_files_of(source, tokenizer, options);
    manifest.origins.bundle_has_adapter =
        source.origins.adapter || (source.origins.bundle && source.origins.bundle_has_adapter);
  } else {
    manifest.origins.random_weights = source.origins.random_weights;
    if (has_weights) manifest.origins.weights = source.origins.weights;
    manifest.origins.adapter = source.origins.adapter;
    if (tokenizer) manifest.origins.checkpoints = {*tokenizer};
    if (tokenizer && lies_within(*tokenizer, folder))
      fail(
          "{}: the plan would replace the tokenizer that it points to. Give [[bundle]], or another "
          "[[output]].",
          folder.string());
  }
  files[kGraph] = source.text.text;
  if (!source.text.config.empty()) files[kConfig] = source.text.config;
  if (gpu) written.tuned = tune_for(*gpu, source, options, manifest.targets);
  WeightPacker packer;
  for (const CompileOptions& chosen : manifest.targets) {
    manifest.options = chosen;
    // The others have the same notes as the first.
    const Plan& plan = written.plans.emplace_back(
        build(source, chosen, written.plans.empty() ? options : Options()).plan);
    add_plan(manifest, plan, files);
    if (written.is_bundle)
      files[target_file(manifest, kOffsets)] =
          to_string(json_of(packer.add(plan, prepared(plan)))) + "\n";
  }
  if (written.is_bundle) files[kWeights] = packer.finish();
  files[kManifest] = print_manifest(manifest, files);
  write_folder(folder, files);
  return written;
}

std::optional<Plan> read_plan(const Source& source, const Options& options) {
  const Manifest& manifest = source.plan.value();
  const std::string file = target_file(manifest, kPlan);
  const std::string text = read_checked(manifest, file);
  const std::string place = manifest.folder / file;
  std::optional<Plan> plan = with_error_context(place, [&] { return plan_from_json(text); });
  if (!plan) return std::nullopt;
  if (!is_made_from(source, *plan))
    fail("{}: it belongs to another graph or other options. Compile the model again.", place);
  if (options.schedule)
    with_error_context(manifest.folder.string(), [&] { set_schedule(*plan, *options.schedule); });
  for (const std::string& note : plan->notes) options.note(note);
  return plan;
}

bool holds_kernels_of(const Manifest& manifest, const Plan& plan) {
  return std::ranges::all_of(plan.kernels, [&](const KernelCode& kernel) {
    const auto saved = manifest.checksums.find(kernel_file(manifest, kernel, "cu"));
    return saved != manifest.checksums.end() && saved->second == hash_hex(kernel.source);
  });
}

CubinSource saved_cubins(const Manifest& manifest) {
  return [manifest](const Plan& plan, const std::vector<int>& kernels) {
    std::vector<std::string> cubins;
    cubins.reserve(kernels.size());
    for (const int kernel : kernels) {
      cubins.push_back(
          read_checked(manifest, kernel_file(manifest, plan.kernels[kernel], "cubin")));
    }
    return cubins;
  };
}

}  // namespace tinyfuse
