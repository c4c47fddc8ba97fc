// Reads and writes manifest.json. It is separate from plan.json, so that a plan whose plan.json is
// outdated can still be rebuilt.
#include "engine/load/manifest.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "ir/plan/select_program.h"
#include "runtime/weights/checkpoint.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/io/text_file.h"
#include "support/json.h"

namespace tinyfuse {
namespace {

namespace fs = std::filesystem;
using namespace plan_file;

constexpr int kFormat = 1;
constexpr size_t kLargestFile = size_t{1} << 30;  // but for the weights, which are not held whole

std::string read_up_to(const Path& path, size_t most) {
  const InputFile file(path);
  with_error_context(path.string(), [&] { check_file_size(file.size(), most); });
  return file.read(0, file.size());
}

template <class Read>
auto unless_damaged(const Path& file, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    const std::string_view cause = error.what();
    fail("{}: the file is damaged: {}{} Compile the model again.", file.string(), cause,
         cause.ends_with('.') ? "" : ".");
  }
}

const std::string& string_at(const Json& saved, const char* key) {
  return saved.at(key).text(in_quotes(key));
}

std::map<std::string, std::string> strings_in(const Json::Object& saved) {
  std::map<std::string, std::string> strings;
  for (const auto& [key, value] : saved) strings[key] = value.text(in_quotes(key));
  return strings;
}

Json to_json(const std::optional<Location>& location) {
  if (!location) return {};
  if (!location->repo) return {Json::Object{{"path", location->path.string()}}};
  return {Json::Object{{"hub", location->repo->name()}, {"commit", location->repo->commit()}}};
}

std::optional<Location> location_from(const Json& saved) {
  if (!saved.get_if<Json::Object>()) return std::nullopt;
  if (saved.find("path")) return Location{string_at(saved, "path"), nullptr};
  return Location{{},
                  std::make_shared<HubRepo>(string_at(saved, "hub"), string_at(saved, "commit"))};
}

Json to_json(const StoredEncodings& encodings) {
  Json::Object saved;
  for (const auto& [name, encoding] : encodings) {
    Json::Object members = {{"code", name_of(encoding.code)},
                            {"group", encoding.group},
                            {"zeros", encoding.has_zeros},
                            {"transposed", encoding.depth_axis == 0}};
    if (!encoding.order.empty()) members.emplace_back("order", encoding.order);
    saved.emplace_back(name, members);
  }
  return {std::move(saved)};
}

Json to_json(const CompileOptions& options) {
  Json::Object saved = {{"arch", options.target.arch()},
                        {"tier", name_of(options.target.tier)},
                        {"dtype", options.dtype ? json_of(name_of(*options.dtype)) : Json{}},
                        {"max_batch", options.max_batch},
                        {"max_context", options.max_context},
                        {"disable", options.disabled}};
  const auto add_tiles = [&](const char* key, const std::map<std::string, Tile>& tiles) {
    Json::Object texts;
    for (const auto& [name, tile] : tiles) texts.emplace_back(name, to_string(tile));
    if (!texts.empty()) saved.emplace_back(key, texts);
  };
  if (options.schedule != DecodeMode::automatic)
    saved.emplace_back("schedule", name_of(options.schedule));
  if (options.quantize) saved.emplace_back("quantize", name_of(*options.quantize));
  if (options.has_fp8_cache) saved.emplace_back("cache_dtype", "fp8");
  add_tiles("tile", options.tiles.by_hand);
  add_tiles("tuned", options.tiles.tuned);
  if (options.multiprocessors != kTypicalMultiprocessors)
    saved.emplace_back("multiprocessors", options.multiprocessors);
  if (!options.encodings.empty()) saved.emplace_back("encodings", to_json(options.encodings));
  return {std::move(saved)};
}

std::map<std::string, Tile> tiles_from(const Json& saved, const char* key) {
  std::map<std::string, Tile> tiles;
  for (const auto& [name, text] : strings_in(saved.object_at(key))) tiles[name] = parse_tile(text);
  return tiles;
}

int64_t count_at(const Json& saved, const char* key) {
  const auto* count = saved.at(key).get_if<int64_t>();
  if (!count || *count < 1 || *count > INT32_MAX) fail("a count is not from 1 to {}.", INT32_MAX);
  return *count;
}

StoredEncoding encoding_from(const Json& saved) {
  const std::optional<Code> code = find_code(string_at(saved, "code"));
  if (!code) fail("a weight has an unknown code.");
  return {*code, count_at(saved, "group"), saved.at("zeros").flag("\"zeros\""),
          saved.at("transposed").flag("\"transposed\"") ? 0 : 1,
          saved.find("order") ? string_at(saved, "order") : ""};
}

CompileOptions options_from(const Json& saved) {
  CompileOptions options;
  options.target = make_target(string_at(saved, "arch"), find_tier(string_at(saved, "tier")));
  if (!saved.at("dtype").is_null()) options.dtype = find_dtype(string_at(saved, "dtype"));
  if (options.dtype && !is_float(*options.dtype)) fail("its dtype is no float type.");
  options.max_batch = count_at(saved, "max_batch");
  if (!saved.at("max_context").is_null()) options.max_context = count_at(saved, "max_context");
  for (const std::string& pass : saved.names_at("disable")) options.disabled.insert(pass);
  if (saved.find("schedule"))
    options.schedule = find_schedule(string_at(saved, "schedule")).value_or(DecodeMode::automatic);
  if (saved.find("quantize")) {
    options.quantize = find_code(string_at(saved, "quantize"));
    if (options.quantize.value_or(Code::int4) == Code::int4) fail("it quantizes to no known type.");
  }
  options.has_fp8_cache = saved.find("cache_dtype") != nullptr;
  if (options.has_fp8_cache && string_at(saved, "cache_dtype") != "fp8")
    fail("its cache has no known type.");
  options.tiles = {tiles_from(saved, "tile"), tiles_from(saved, "tuned")};
  if (saved.find("multiprocessors")) options.multiprocessors = count_at(saved, "multiprocessors");
  for (const auto& [name, encoding] : saved.object_at("encodings"))
    options.encodings[name] = encoding_from(encoding);
  return options;
}

// Whether it can be printed without loss.
bool is_utf8(const Json& json) {
  if (const auto* members = json.get_if<Json::Object>())
    return std::ranges::all_of(*members, [](const auto& each) { return is_utf8(each.value); });
  const auto* text = json.get_if<std::string>();
  return text == nullptr || parse_json(in_quotes(*text)).text("it") == *text;
}

Json with_sorted_keys(Json json) {
  if (auto* members = std::get_if<Json::Object>(&json.value)) {
    std::ranges::sort(*members, {}, &Json::Member::key);
    for (Json::Member& member : *members) member.value = with_sorted_keys(std::move(member.value));
  }
  return json;
}

Json read_saved(const Path& folder) {
  const Path path = folder / kManifest;
  const std::string text = read_up_to(path, kLargestJsonFile);
  Json saved = unless_damaged(path, [&] { return parse_json(text); });
  with_error_context(path.string(), [&] { check_format(saved); });
  return saved;
}

// Leaves out the graph's text and config, which are files of their own.
Manifest manifest_from(const Json& saved, const Path& folder) {
  return unless_damaged(folder / kManifest, [&] {
    Manifest manifest{.folder = folder, .options = options_from(saved.at("options"))};
    manifest.targets = {manifest.options};
    for (const Json& other : saved.list_at("other_targets"))
      manifest.targets.push_back(options_from(other));
    manifest.graph.settings = strings_in(saved.at("set").object("\"set\""));
    manifest.checksums = strings_in(saved.at("checksums").object("\"checksums\""));
    for (const auto& file : manifest.checksums) {
      if (!is_inside_folder(file.first)) fail("{} lies outside the folder.", in_quotes(file.first));
    }
    if (manifest.checksums.contains(kWeights)) {
      manifest.origins = {.bundle = fs::absolute(folder),
                          .checkpoints = {{fs::absolute(folder)}},
                          .bundle_has_adapter = saved.find("adapter") != nullptr};
      return manifest;
    }
    manifest.origins.random_weights = saved.at("weights").get_if<std::string>() != nullptr;
    manifest.origins.weights = location_from(saved.at("weights"));
    manifest.origins.adapter = location_from(saved["adapter"]);
    if (saved.find("adapter") && !manifest.origins.adapter) fail("its adapter is no location.");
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

// The checksum leaves out the paths of the weights and tokenizer, which may move. It covers the
// JSON as saved, so that it holds however another version parses that.
std::string manifest_checksum(const Json& saved) {
  Json::List all = saved.list_at("other_targets");
  all.insert(all.begin(), saved.at("options"));
  all.push_back(saved.at("set"));
  if (saved.find("adapter")) all.push_back({"adapter"});  // which may move, but not go
  for (Json& each : all) each = with_sorted_keys(std::move(each));
  return hash_hex(to_line({std::move(all)}));
}

std::string print_manifest(const Manifest& manifest, const Files& files) {
  const Origins& origins = manifest.origins;
  const Json weights = origins.random_weights ? Json{"random"} : to_json(origins.weights);
  const Json tokenizer = origins.checkpoints.empty() ? Json{} : to_json(origins.checkpoints[0]);
  Json::Object saved = {{"format", kFormat},
                        {"options", to_json(manifest.targets[0])},
                        {"set", manifest.graph.settings},
                        {"weights", weights},
                        {"tokenizer", tokenizer}};
  if (origins.adapter) saved.emplace_back("adapter", to_json(origins.adapter));
  if (origins.bundle_has_adapter) saved.emplace_back("adapter", "merged");
  Json::List others;
  for (size_t i = 1; i < manifest.targets.size(); ++i)
    others.push_back(to_json(manifest.targets[i]));
  if (!others.empty()) saved.emplace_back("other_targets", others);
  std::map<std::string, std::string> checksums = {{kManifest, manifest_checksum({saved})}};
  for (const auto& [name, bytes] : files) checksums.try_emplace(name, hash_hex(bytes));
  saved.emplace_back("checksums", checksums);
  if (!is_utf8({saved})) {
    fail("{}: a plan cannot record a path or a setting that is not UTF-8",
         manifest.folder.string());
  }
  return to_string({std::move(saved)}) + "\n";
}

Manifest read_manifest(const Path& folder) {
  const Json saved = read_saved(folder);
  Manifest manifest = manifest_from(saved, folder);
  verify_checksum(manifest, kManifest, manifest_checksum(saved));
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
  std::string bytes = read_up_to(manifest.folder / file, kLargestFile);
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
      "{}: the plan was compiled with another [[arch]], for {}. Leave the option out, or compile "
      "the checkpoint or graph again with it.",
      manifest.folder.string(), architectures_of(manifest));
}

void require_runs_on(const Manifest& manifest, const Gpu& gpu) {
  for (const CompileOptions& each : manifest.targets) {
    if (runs_on(each.target, gpu)) return;
  }
  fail(
      "{}: its code, for {}, does not run on cuda:{} ({}, sm_{}). Compile the model with "
      "[[arch=sm_{}]].",
      manifest.folder.string(), architectures_of(manifest), gpu.ordinal, gpu.name, gpu.capability,
      gpu.capability);
}

}  // namespace tinyfuse
