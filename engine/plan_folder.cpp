// manifest.json holds what a plan was made from, apart from plan.json, so that a plan whose
// plan.json is of no more use can still be rebuilt.
#include "engine/plan_folder.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "engine/build.h"
#include "engine/special_tokens.h"
#include "engine/weights.h"
#include "ir/plan_json.h"
#include "ir/select_program.h"
#include "runtime/kernel_cache.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/text_file.h"

namespace tinyfuse {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kFormat = 1;
constexpr const char* kManifest = "manifest.json";
constexpr const char* kPlan = "plan.json";
constexpr const char* kGraph = "graph.json";
constexpr const char* kConfig = "config.json";

std::string kernel_file(const KernelCode& kernel, std::string_view extension) {
  return fmt::format("kernels/{}.{}", kernel.name, extension);
}

json to_json(const std::optional<Location>& location) {
  if (!location) return nullptr;
  if (!location->repo) return {{"path", location->path.string()}};
  return {{"hub", location->repo->name()}, {"commit", location->repo->commit()}};
}

std::optional<Location> location_from(const json& saved) {
  if (!saved.is_object()) return std::nullopt;
  if (saved.contains("path")) return Location{saved.at("path").get<std::string>(), nullptr};
  return Location{{},
                  std::make_shared<HubRepo>(saved.at("hub").get<std::string>(),
                                            saved.at("commit").get<std::string>())};
}

json to_json(const CompileOptions& options) {
  json saved = {{"arch", options.target.arch()},
                {"tier", name_of(options.target.tier)},
                {"dtype", options.dtype ? json(name_of(*options.dtype)) : json()},
                {"max_batch", options.max_batch},
                {"max_context", options.max_context ? json(*options.max_context) : json()},
                {"disable", options.disabled}};
  // These are left out unless they were given, so a manifest without them has the same checksum.
  if (options.schedule != Schedule::automatic) saved["schedule"] = name_of(options.schedule);
  if (options.quantized) saved["quantize"] = "int8";
  for (const auto& [name, tile] : options.tiles.by_hand) saved["tile"][name] = to_string(tile);
  for (const auto& [key, tile] : options.tiles.tuned) saved["tuned"][key] = to_string(tile);
  if (options.multiprocessors != kTypicalMultiprocessors)
    saved["multiprocessors"] = options.multiprocessors;
  return saved;
}

std::map<std::string, Tile> tiles_from(const json& saved, const char* key) {
  std::map<std::string, Tile> tiles;
  for (const auto& [name, text] : saved.value(key, std::map<std::string, std::string>()))
    tiles[name] = parse_tile(text);
  return tiles;
}

CompileOptions options_from(const json& saved) {
  CompileOptions options;
  options.target = make_target(saved.at("arch").get<std::string>(),
                               find_tier(saved.at("tier").get<std::string>()));
  if (!saved.at("dtype").is_null())
    options.dtype = find_dtype(saved.at("dtype").get<std::string>());
  options.max_batch = saved.at("max_batch").get<int64_t>();
  if (!saved.at("max_context").is_null())
    options.max_context = saved.at("max_context").get<int64_t>();
  saved.at("disable").get_to(options.disabled);
  options.schedule = find_schedule(saved.value("schedule", "auto")).value_or(Schedule::automatic);
  options.quantized = saved.contains("quantize");
  options.tiles = {tiles_from(saved, "tile"), tiles_from(saved, "tuned")};
  options.multiprocessors = saved.value("multiprocessors", kTypicalMultiprocessors);
  return options;
}

// The manifest's own checksum leaves out the places of the weights and tokenizer, which may move.
std::string checksum_of(const CompileOptions& options,
                        const std::map<std::string, std::string>& settings) {
  return hash_hex(
      json{to_json(options), settings}.dump(-1, ' ', false, json::error_handler_t::replace));
}

// Leaves out the graph's text and config, which are files of their own.
Manifest parse_manifest(const Path& folder) {
  const Path path = folder / kManifest;
  try {
    const std::string text = read_file(path);
    const json saved = json::parse(in_place(path.string(), [&] { return checked_text(text); }));
    if (saved.at("format").get<int64_t>() != kFormat) {
      fail("{}: the plan has format {}, and this tinyfuse reads format {}. Use a newer tinyfuse.",
           path.string(), saved.at("format").dump(), kFormat);
    }
    Manifest manifest{.folder = folder, .options = options_from(saved.at("options"))};
    saved.at("set").get_to(manifest.graph.settings);
    saved.at("checksums").get_to(manifest.checksums);
    manifest.origins.random_weights = saved.at("weights") == "random";
    manifest.origins.weights = location_from(saved.at("weights"));
    if (const auto tokenizer = location_from(saved.at("tokenizer"))) {
      manifest.origins.checkpoints = {*tokenizer};
    }
    return manifest;
  } catch (const json::exception& error) {
    const std::string_view cause = error.what();
    fail("{}: the file is damaged: {}. Compile the model again.", path.string(),
         cause.substr(cause.find("] ") + 2));
  }
}

void verify(const Manifest& manifest, const std::string& file, const std::string& checksum) {
  const auto recorded = manifest.checksums.find(file);
  if (recorded != manifest.checksums.end() && recorded->second == checksum) return;
  fail(
      "{}: the file is damaged or was changed, if only in its line endings: it does not match its "
      "checksum. Compile the model again.",
      (manifest.folder / file).string());
}

std::string read_checked(const Manifest& manifest, const std::string& file) {
  std::string bytes = read_file(manifest.folder / file);
  verify(manifest, file, hash_hex(bytes));
  return bytes;
}

// Replacing a folder deletes all that is in it, so every file there must be an earlier plan's.
void check_replaceable(const Path& folder) {
  if (!fs::exists(folder)) return;
  if (!fs::is_directory(folder)) fail("{}: it is a file, and a plan is a folder", folder.string());
  std::map<std::string, std::string> owned;
  if (is_plan_folder(folder)) {
    try {
      owned = parse_manifest(folder).checksums;
      owned.insert({{kManifest, ""}, {"kernels", ""}});
    } catch (const Error&) {
      fail(
          "{}: its {} is missing or damaged, so no file there is known to be part of a plan. Give "
          "-o a new or empty folder.",
          folder.string(), kManifest);
    }
  }
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder).string();
    if (owned.contains(name)) continue;
    fail(
        "{}: the folder holds {}, which is not known to be part of a plan. Give -o a new or empty "
        "folder.",
        folder.string(), name);
  }
}

}  // namespace

bool is_plan_folder(const Path& path) {
  std::error_code ignored;
  return fs::exists(path / kPlan, ignored) ||
         (fs::exists(path / kManifest, ignored) && fs::exists(path / kGraph, ignored));
}

WrittenPlan compile_to_folder(const Source& source, const Options& options, const Path& folder,
                              bool tunes) {
  check_replaceable(folder);
  const std::optional<Gpu> gpu =
      tunes ? std::optional(require_gpu(options, "--tune")) : std::nullopt;
  Origins origins = source.origins;
  if (nodes_of(source.graph(), Op::weight).empty()) origins.weights.reset();
  if (origins.weights) open_weights(source);
  const std::optional<Location> tokenizer =
      is_language_model(source.graph()) ? find_tokenizer(origins) : std::nullopt;
  // So that all of `generate`'s files are sound, and at hand later.
  if (tokenizer) find_special_tokens(source, read_tokenizer(*tokenizer));

  CompileOptions chosen =
      gpu ? compile_options(source, options, gpu) : compile_options(source, options);
  std::vector<TunedKernel> tuned;
  if (gpu) {
    tuned = tune(source, chosen, *gpu, options);
    chosen.tiles.tuned = winners_of(tuned);
  }
  Plan plan = build(source, chosen, options).plan;
  std::vector<int> kernels(plan.kernels.size());
  std::iota(kernels.begin(), kernels.end(), 0);
  const std::vector<std::string> cubins = build_cubins(plan, kernels);

  std::map<std::string, std::string> files = {{kPlan, plan_to_json(plan)},
                                              {kGraph, source.text.text}};
  if (!source.text.config.empty()) files[kConfig] = source.text.config;
  for (const int kernel : kernels) {
    files[kernel_file(plan.kernels[kernel], "cu")] = plan.kernels[kernel].source;
    files[kernel_file(plan.kernels[kernel], "cubin")] = cubins[kernel];
  }
  json manifest = {{"format", kFormat},
                   {"options", to_json(chosen)},
                   {"set", source.text.settings},
                   {"weights", origins.random_weights ? json("random") : to_json(origins.weights)},
                   {"tokenizer", to_json(tokenizer)}};
  for (const auto& [name, bytes] : files) manifest["checksums"][name] = hash_hex(bytes);
  manifest["checksums"][kManifest] = checksum_of(chosen, source.text.settings);
  try {
    files[kManifest] = manifest.dump(2) + "\n";
  } catch (const json::exception&) {
    fail("{}: a plan cannot record a path or a setting that is not UTF-8", folder.string());
  }
  write_folder(folder, files);
  return {std::move(plan), std::move(tuned)};
}

Manifest read_manifest(const Path& folder) {
  Manifest manifest = parse_manifest(folder);
  verify(manifest, kManifest, checksum_of(manifest.options, manifest.graph.settings));
  manifest.graph.name = (folder / kGraph).string();
  manifest.graph.text = read_checked(manifest, kGraph);
  if (manifest.checksums.contains(kConfig)) manifest.graph.config = read_checked(manifest, kConfig);
  return manifest;
}

Plan read_plan(const Manifest& manifest, const Options& options) {
  const std::string text = read_checked(manifest, kPlan);
  Plan plan = in_place((manifest.folder / kPlan).string(), [&] { return plan_from_json(text); });
  if (options.schedule)
    in_place(manifest.folder.string(), [&] { set_schedule(plan, *options.schedule); });
  for (const std::string& note : plan.notes) options.note(note);
  return plan;
}

bool holds_kernels_of(const Manifest& manifest, const Plan& plan) {
  return std::ranges::all_of(plan.kernels, [&](const KernelCode& kernel) {
    const auto saved = manifest.checksums.find(kernel_file(kernel, "cu"));
    return saved != manifest.checksums.end() && saved->second == hash_hex(kernel.source);
  });
}

CubinSource saved_cubins(const Manifest& manifest) {
  return [manifest](const Plan& plan, const std::vector<int>& kernels) {
    std::vector<std::string> cubins;
    cubins.reserve(kernels.size());
    for (const int kernel : kernels) {
      cubins.push_back(read_checked(manifest, kernel_file(plan.kernels[kernel], "cubin")));
    }
    return cubins;
  };
}

}  // namespace tinyfuse
