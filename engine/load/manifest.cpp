// The manifest stands apart from plan.json, so that a plan whose plan.json is of no more use can
// still be rebuilt.
#include "engine/load/manifest.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "ir/plan/select_program.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/json.h"

namespace tinyfuse {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using namespace plan_file;

constexpr int kFormat = 1;

template <class Read>
auto unless_damaged(const Path& file, Read read) {
  std::string cause;
  try {
    return read();
  } catch (const json::exception& error) {
    cause = error.what();
    cause.erase(0, cause.find("] ") + 2);
  } catch (const Error& error) {
    cause = error.what();
  }
  fail("{}: the file is damaged: {}{} Compile the model again.", file.string(), cause,
       cause.ends_with('.') ? "" : ".");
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
  if (options.schedule != DecodeMode::automatic) saved["schedule"] = name_of(options.schedule);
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

int64_t count_from(const json& saved) {
  if (!saved.is_number_integer() || saved < 1 || saved > INT32_MAX)
    fail("a count is not from 1 to {}.", INT32_MAX);
  return saved.get<int64_t>();
}

CompileOptions options_from(const json& saved) {
  CompileOptions options;
  options.target = make_target(saved.at("arch").get<std::string>(),
                               find_tier(saved.at("tier").get<std::string>()));
  if (!saved.at("dtype").is_null())
    options.dtype = find_dtype(saved.at("dtype").get<std::string>());
  if (options.dtype && !is_float(*options.dtype)) fail("its dtype is no float type.");
  options.max_batch = count_from(saved.at("max_batch"));
  if (!saved.at("max_context").is_null()) options.max_context = count_from(saved.at("max_context"));
  saved.at("disable").get_to(options.disabled);
  options.schedule = find_schedule(saved.value("schedule", "auto")).value_or(DecodeMode::automatic);
  options.quantized = saved.contains("quantize");
  options.tiles = {tiles_from(saved, "tile"), tiles_from(saved, "tuned")};
  options.multiprocessors =
      count_from(saved.value("multiprocessors", json(kTypicalMultiprocessors)));
  return options;
}

// The manifest's own checksum leaves out the places of the weights and tokenizer, which may move.
// It is of what was saved, so that it holds however another version reads that.
std::string checksum_of(const json& saved) {
  json all = json::array({saved.at("options")});
  for (const json& other : saved.value("other_targets", json::array())) all.push_back(other);
  all.push_back(saved.at("set"));
  return hash_hex(all.dump(-1, ' ', false, json::error_handler_t::replace));
}

// Our own parser goes first, since it bounds the nesting.
json read_saved(const Path& folder) {
  const Path path = folder / kManifest;
  const std::string text = read_file(path);
  const Json saved = unless_damaged(path, [&] { return parse_json(text); });
  with_error_context(path.string(), [&] { check_format(saved); });
  return unless_damaged(path, [&] { return json::parse(to_string(saved)); });
}

// Leaves out the graph's text and config, which are files of their own.
Manifest manifest_from(const json& saved, const Path& folder) {
  return unless_damaged(folder / kManifest, [&] {
    Manifest manifest{.folder = folder, .options = options_from(saved.at("options"))};
    manifest.targets = {manifest.options};
    for (const json& other : saved.value("other_targets", json::array()))
      manifest.targets.push_back(options_from(other));
    saved.at("set").get_to(manifest.graph.settings);
    saved.at("checksums").get_to(manifest.checksums);
    for (const auto& file : manifest.checksums) {
      const Path name = file.first;
      if (name.is_absolute() || std::count(name.begin(), name.end(), "..") > 0)
        fail("{} lies outside the folder.", in_quotes(file.first));
    }
    if (manifest.checksums.contains(kWeights)) {
      manifest.origins = {.bundle = fs::absolute(folder), .checkpoints = {{fs::absolute(folder)}}};
      return manifest;
    }
    manifest.origins.random_weights = saved.at("weights") == "random";
    manifest.origins.weights = location_from(saved.at("weights"));
    if (const auto tokenizer = location_from(saved.at("tokenizer")))
      manifest.origins.checkpoints = {*tokenizer};
    return manifest;
  });
}

std::string architectures_of(const Manifest& manifest) {
  std::vector<std::string> names;
  for (const CompileOptions& each : manifest.targets) names.push_back(each.target.arch());
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace

bool is_plan_folder(const Path& path) {
  std::error_code ignored;
  return fs::exists(path / kPlan, ignored) ||
         (fs::exists(path / kManifest, ignored) && fs::exists(path / kGraph, ignored));
}

std::string target_file(const Manifest& manifest, std::string_view name) {
  if (manifest.targets.size() == 1) return std::string(name);
  return fmt::format("{}/{}", manifest.options.target.arch(), name);
}

std::string print_manifest(const Manifest& manifest, const Files& files) {
  const Origins& origins = manifest.origins;
  json saved = {
      {"format", kFormat},
      {"options", to_json(manifest.targets[0])},
      {"set", manifest.graph.settings},
      {"weights", origins.random_weights ? json("random") : to_json(origins.weights)},
      {"tokenizer", origins.checkpoints.empty() ? json() : to_json(origins.checkpoints[0])}};
  for (size_t i = 1; i < manifest.targets.size(); ++i)
    saved["other_targets"].push_back(to_json(manifest.targets[i]));
  for (const auto& [name, bytes] : files) saved["checksums"][name] = hash_hex(bytes);
  saved["checksums"][kManifest] = checksum_of(saved);
  try {
    return saved.dump(2) + "\n";
  } catch (const json::exception&) {
    fail("{}: a plan cannot record a path or a setting that is not UTF-8",
         manifest.folder.string());
  }
}

Manifest read_manifest(const Path& folder) {
  const json saved = read_saved(folder);
  Manifest manifest = manifest_from(saved, folder);
  verify_checksum(manifest, kManifest, checksum_of(saved));
  manifest.graph.name = (folder / kGraph).string();
  manifest.graph.text = read_checked(manifest, kGraph);
  if (manifest.checksums.contains(kConfig)) manifest.graph.config = read_checked(manifest, kConfig);
  // Other code reads a bundle's tokenizer and generation config, as it would a checkpoint's.
  std::vector<const char*> texts = {"tokenizer.json", kGenerationConfig, kChatFiles[0],
                                    Tokenizer::kOwnConfig};
  texts.insert(texts.end(), Tokenizer::kOlderFiles.begin(), Tokenizer::kOlderFiles.end());
  for (const char* file : texts) {
    if (manifest.checksums.contains(file) || (manifest.origins.bundle && is_present(folder / file)))
      read_checked(manifest, file);
  }
  return manifest;
}

std::string read_checked(const Manifest& manifest, const std::string& file) {
  std::string bytes = read_file(manifest.folder / file);
  verify_checksum(manifest, file, hash_hex(bytes));
  return bytes;
}

void verify_checksum(const Manifest& manifest, const std::string& file,
                     const std::string& checksum) {
  const auto recorded = manifest.checksums.find(file);
  if (recorded != manifest.checksums.end() && recorded->second == checksum) return;
  fail(
      "{}: the file is damaged or was changed{}: it does not match its checksum. Compile the model "
      "again.",
      (manifest.folder / file).string(),
      file.ends_with("bin") ? "" : ", if only in its line endings");
}

std::set<std::string> entries_of_plan(const Path& folder) {
  std::set<std::string> entries = {kManifest, "kernels"};
  for (const auto& file : manifest_from(read_saved(folder), folder).checksums) {
    for (Path path = file.first; path.has_relative_path(); path = path.parent_path())
      entries.insert(path);
  }
  return entries;
}

size_t best_target(const std::vector<CompileOptions>& targets, const Gpu& gpu) {
  const auto merit = [&](const CompileOptions& each) {
    return runs_on(each.target, gpu) ? each.target.capability : 0;
  };
  return std::ranges::max_element(targets, {}, merit) - targets.begin();
}

const CompileOptions& target_for(const Manifest& manifest, const std::string& arch) {
  for (const CompileOptions& each : manifest.targets) {
    if (each.target.capability == make_target(arch).capability) return each;
  }
  fail(
      "{}: the plan was compiled with another --arch, for {}. Leave the option out, or compile the "
      "checkpoint or graph again with it.",
      manifest.folder.string(), architectures_of(manifest));
}

void require_runs_on(const Manifest& manifest, const Gpu& gpu) {
  for (const CompileOptions& each : manifest.targets) {
    if (runs_on(each.target, gpu)) return;
  }
  fail(
      "{}: its code, for {}, does not run on cuda:{} ({}, sm_{}). Compile the model with --arch "
      "sm_{}.",
      manifest.folder.string(), architectures_of(manifest), gpu.ordinal, gpu.name, gpu.capability,
      gpu.capability);
}

}  // namespace tinyfuse
