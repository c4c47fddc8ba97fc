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

Path fetch_safetensors(HubRepo& repo) {
  const char* const whole = "model.safetensors";
  const char* const index_name = "model.safetensors.index.json";
  if (!repo.cached(index_name) && repo.try_fetch(whole)) return repo.snapshot();
  if (const std::optional<Path> index = repo.try_fetch(index_name)) {
    for (const auto& entry : read_shard_index(*index)) repo.fetch(entry.second);
    return repo.snapshot();
  }
  if (repo.update_for({whole, index_name})) return fetch_safetensors(repo);
  try {
    return repo.fetch(whole);
  } catch (const Error& error) {
    // Offline, the repository may have safetensors that are merely not cached.
    if (repo.is_offline()) throw;
    fail("{} {}", error.what(), kHowToConvert);
  }
}

}  // namespace

std::string Location::name() const { return repo ? repo->name() : path.string(); }

bool is_same_place(const Location& a, const Location& b) {
  std::error_code ignored;
  return a.repo || b.repo ? a.name() == b.name() : fs::equivalent(a.path, b.path, ignored);
}

bool is_weights_file(const Path& path) {
  const std::string name = path.filename();
  return name.ends_with(".safetensors") || name.ends_with(".index.json") || name.ends_with(".bin");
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

Path fetch_weights(const Location& location) {
  if (!location.repo) return location.path;
  Path path = fetch_safetensors(*location.repo);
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
