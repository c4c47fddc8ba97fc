// Opens a checkpoint, in the layout that transformers' save_pretrained writes.
#include "runtime/weights/checkpoint.h"

#include <algorithm>

#include "support/error.h"
#include "support/io/text_file.h"
#include "support/json.h"

namespace tinyfuse {
namespace {

StoredTensors open_shards(const Path& index_path) {
  std::map<std::string, StoredTensors> shards;
  StoredTensors tensors;
  for (const auto& [name, shard] : read_shard_index(index_path)) {
    const Path path = index_path.parent_path() / shard;
    if (!shards.contains(shard)) shards[shard] = open_safetensors(path);
    const auto tensor = shards[shard].find(name);
    if (tensor == shards[shard].end()) {
      fail("{}: it lacks the tensor \"{}\", which {} places there", path.string(), name,
           index_path.filename().string());
    }
    tensors.insert(*tensor);
  }
  // transformers also loads what a shard holds beyond the index.
  for (auto& shard : shards) tensors.merge(shard.second);
  return tensors;
}

// The folder's one file of weights, or the index of its shards.
Path weights_in(const Path& folder) {
  std::error_code ignored;
  for (const char* name : {kWeightsFile, kShardIndexFile}) {
    if (is_present(folder / name)) return folder / name;
  }
  std::map<Path, Path> by_extension;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored))
    by_extension[entry.path().extension()] = entry.path().filename();
  if (by_extension.contains(".safetensors")) {
    fail(
        "{}: it has no model.safetensors or model.safetensors.index.json. If {} holds all the "
        "weights, give that file.",
        folder.string(), by_extension[".safetensors"].string());
  }
  if (by_extension.contains(".bin")) {
    fail("{}: it has .bin weights, and tinyfuse reads only safetensors. {}", folder.string(),
         kHowToConvert);
  }
  refuse_gguf_in(folder);
  fail("{}: it has no model.safetensors or model.safetensors.index.json", folder.string());
}

}  // namespace

bool is_shard_index(const Path& path) { return path.string().ends_with(".index.json"); }

bool is_inside_folder(const std::string& relative) {
  const Path path(relative);
  return !relative.empty() && relative.find('\0') == std::string::npos && !path.has_root_path() &&
         std::count(path.begin(), path.end(), Path("..")) == 0;
}

std::map<std::string, std::string> read_shard_index(const Path& path) {
  const std::string text = read_text_file(path);
  return with_error_context(path.string(), [&] {
    const Json index = parse_json(text);
    std::map<std::string, std::string> shards;
    for (const auto& [name, value] : index.at("weight_map").object("\"weight_map\"")) {
      const std::string& shard = value.text("the shard of " + in_quotes(name));
      if (!is_inside_folder(shard)) {
        fail("the shard of \"{}\" must be a file inside this folder, not \"{}\"", name, shard);
      }
      shards[name] = Path(shard).lexically_normal();
    }
    return shards;
  });
}

Checkpoint::Checkpoint(const Path& path) {
  std::error_code ignored;
  path_ = std::filesystem::is_directory(path, ignored) ? weights_in(path) : path;
  tensors_ = is_shard_index(path_) ? open_shards(path_) : open_safetensors(path_);
  for (const auto& [name, stored] : tensors_) {
    for (const std::string& other : stored.other_names) stored_as_[other] = name;
  }
}

const StoredTensor* Checkpoint::find_stored(const std::vector<std::string>& names) const {
  for (const std::string& name : names) {
    if (tensors_.contains(name)) return &tensors_.at(name);
    if (stored_as_.contains(name)) return &tensors_.at(stored_as_.at(name));
  }
  return nullptr;
}

const StoredTensor& Checkpoint::find(const std::vector<std::string>& names,
                                     const TensorType& type) const {
  std::string tried;
  for (const std::string& name : names) {
    tried += fmt::format("{}\"{}\"", tried.empty() ? "" : " or ", name);
    const bool is_adapted = name == names.front() && adapted_.contains(name);
    const StoredTensor* stored = is_adapted ? &adapted_.at(name) : find_stored({name});
    if (stored == nullptr) continue;
    const TensorType found = stored->type();
    const bool converts = is_float(found.dtype) && is_float(type.dtype);
    if (found.shape == type.shape && (converts || found.dtype == type.dtype)) return *stored;
    fail(
        "{}: weight \"{}\" is {}, but the graph needs {}. Check that the checkpoint, its "
        "config.json and the graph belong together.",
        stored->file->path().string(), name, to_string(found), to_string(type));
  }
  fail(
      "{}: it has no weight {}, which the graph needs as {}. Check that the checkpoint, its "
      "config.json and the graph belong together.",
      path_.string(), tried, to_string(type));
}

}  // namespace tinyfuse
