// Finding a checkpoint's files on disk or on the hub.
#include "engine/location.h"

#include <nlohmann/json.hpp>
#include <set>

#include "support/error.h"

namespace tinyfuse {
namespace {

namespace fs = std::filesystem;

Path folder_of(const Path& path) { return fs::is_directory(path) ? path : path.parent_path(); }

// A .json file is a tokenizer itself, unless it is the index of some shards.
bool is_tokenizer_file(const Path& path) {
  return path.extension() == ".json" && !path.string().ends_with(".index.json") &&
         !fs::is_directory(path);
}

void fetch_shards(HubRepo& repo, const Path& index) {
  // Checkpoint reads the index again, and says what is wrong with one that is malformed.
  const auto json = nlohmann::json::parse(read_file(index), nullptr, false);
  if (!json.is_object() || !json.contains("weight_map")) return;
  std::set<std::string> shards;
  for (const nlohmann::json& shard : json["weight_map"]) {
    if (shard.is_string()) shards.insert(shard.get<std::string>());
  }
  for (const std::string& shard : shards) repo.fetch(shard);
}

}  // namespace

std::string Location::name() const { return repo ? repo->name() : path.string(); }

Location find_location(const std::string& name) {
  std::error_code ignored;
  // Links are kept: a file in the hub's cache is a link, and its neighbours are beside the link.
  if (fs::exists(name, ignored)) return {fs::absolute(name), nullptr};
  if (name.ends_with(".json") || name.ends_with(".safetensors") || !is_hub_name(name)) {
    fail("{}: there is no such file or folder", name);
  }
  return {{}, std::make_shared<HubRepo>(name)};
}

std::optional<std::string> read_config(const Location& location) {
  if (location.repo) {
    const std::optional<Path> file =
        in_place(location.name() + " is no file or folder, so it was taken for a hub name",
                 [&] { return location.repo->try_fetch("config.json"); });
    return file ? std::optional(read_file(*file)) : std::nullopt;
  }
  const Path file = folder_of(location.path) / "config.json";
  return fs::exists(file) ? std::optional(read_file(file)) : std::nullopt;
}

Path fetch_weights(const Location& location) {
  if (!location.repo) return location.path;
  HubRepo& repo = *location.repo;
  const char* const index_name = "model.safetensors.index.json";
  if (!repo.cached(index_name) && repo.try_fetch("model.safetensors")) return repo.snapshot();
  if (const std::optional<Path> index = repo.try_fetch(index_name)) {
    fetch_shards(repo, *index);
    return repo.snapshot();
  }
  try {
    return repo.fetch("model.safetensors");
  } catch (const Error& error) {
    fail(
        "{}\nIf the repository has only .bin weights, convert them: load the model with "
        "transformers, call save_pretrained(FOLDER), and give tinyfuse that folder.",
        error.what());
  }
}

bool has_tokenizer(const Location& location) {
  if (location.repo) {
    return location.repo->try_fetch("tokenizer.json") || location.repo->try_fetch("vocab.json");
  }
  if (!fs::exists(location.path)) return false;
  return is_tokenizer_file(location.path) || Tokenizer::is_in(folder_of(location.path));
}

Tokenizer read_tokenizer(const Location& location) {
  if (location.repo) return Tokenizer::load(*location.repo);
  return Tokenizer::load(is_tokenizer_file(location.path) ? location.path
                                                          : folder_of(location.path));
}

}  // namespace tinyfuse
