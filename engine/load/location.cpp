// Finds a checkpoint's files on disk or on the hub.
#include "engine/load/location.h"

#include <algorithm>

#include "runtime/weights/checkpoint.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

namespace fs = std::filesystem;

Path folder_of(const Path& path) { return fs::is_directory(path) ? path : path.parent_path(); }

// A .json file is a tokenizer itself, unless it is one of several that belong together.
bool is_tokenizer_file(const Path& path) {
  return path.extension() == ".json" && !is_weights_file(path) && path.filename() != "vocab.json" &&
         !fs::is_directory(path);
}

Path fetch_safetensors(const Location& location) {
  HubRepo& repo = *location.repo;
  if (!repo.cached(kShardIndexFile) && repo.try_fetch(kWeightsFile)) return repo.snapshot();
  if (find_weights_file(location, kShardIndexFile)) return repo.snapshot();
  if (repo.update_for({kWeightsFile, kShardIndexFile})) return fetch_safetensors(location);
  try {
    return repo.fetch(kWeightsFile);
  } catch (const Error& error) {
    // Offline, the repository may have safetensors that are merely not cached.
    if (repo.is_offline()) throw;
    fail("{} {}", error.what(), kHowToConvert);
  }
}

}  // namespace

std::string Location::name() const { return repo ? repo->name() : path.string(); }

bool Location::is_file() const {
  std::error_code ignored;
  return !repo && !fs::is_directory(path, ignored);
}

std::string Location::how_name_was_taken() const {
  return repo ? name() + " is no file or folder, so it was taken for a hub name" : name();
}

bool is_same_place(const Location& a, const Location& b) {
  std::error_code ignored;
  return a.repo || b.repo ? a.name() == b.name() : fs::equivalent(a.path, b.path, ignored);
}

bool is_weights_file(const Path& path) {
  const std::string name = path.filename();
  return name.ends_with(".safetensors") || is_shard_index(path) || name.ends_with(".bin");
}

Location find_location(const std::string& name) {
  // Links are kept: a file in the hub's cache is a link, and its neighbours are beside the link.
  if (is_present(name)) return {fs::absolute(name), nullptr};
  if (name.ends_with(".json") || is_weights_file(name) || !is_hub_name(name)) {
    fail("{}: there is no such file or folder{}", name,
         name.starts_with("https://") ? ". Give a hub model by its name, as OWNER/MODEL." : "");
  }
  return {{}, std::make_shared<HubRepo>(name)};
}

std::optional<Path> find_file(const Location& location, const std::string& name) {
  if (location.repo) return location.repo->try_fetch(name);
  const Path file = folder_of(location.path) / name;
  return is_present(file) ? std::optional(file) : std::nullopt;
}

std::optional<Path> find_weights_file(const Location& location, const Path& name) {
  std::optional<Path> file = find_file(location, name);
  if (file && location.repo && is_shard_index(name)) {
    for (const auto& entry : read_shard_index(*file))
      location.repo->fetch(name.parent_path() / entry.second);
  }
  return file;
}

Path fetch_weights(const Location& location) {
  if (!location.repo) return location.path;
  Path path = fetch_safetensors(location);
  location.repo->try_fetch(kGenerationConfig);  // so that an offline run has the end tokens
  return path;
}

bool has_tokenizer(const Location& location) {
  if (location.repo) {
    return std::ranges::any_of(Tokenizer::kVocabularyFiles, [&](const std::string& name) {
      return location.repo->try_fetch(name).has_value();
    });
  }
  if (!fs::exists(location.path)) return false;
  return is_tokenizer_file(location.path) || Tokenizer::is_in(folder_of(location.path));
}

TokenizerFiles find_tokenizer_files(const Location& location) {
  if (location.repo) return Tokenizer::fetch_files(*location.repo);
  return Tokenizer::files_at(is_tokenizer_file(location.path) ? location.path
                                                              : folder_of(location.path));
}

Tokenizer read_tokenizer(const Location& location) {
  return Tokenizer::load(find_tokenizer_files(location));
}

}  // namespace tinyfuse
