// Finds weights in a checkpoint: one safetensors file, or shards with an index.
#pragma once

#include "runtime/weights/safetensors.h"

namespace tinyfuse {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kShardIndexFile = "model.safetensors.index.json";

bool is_shard_index(const Path& path);  // by its name

// Judged by name alone, since the hub's cache fills a folder with links to files outside it.
bool is_inside_folder(const std::string& relative);

// The file that holds each tensor, by a model.safetensors.index.json. None is outside its folder.
std::map<std::string, std::string> read_shard_index(const Path& path);

// Safe to use from several threads at once.
class Checkpoint {
 public:
  // A file, or a folder with model.safetensors or model.safetensors.index.json.
  explicit Checkpoint(const Path& path);

  // The first of `names` that is there. Throws an Error if none is, or if it does not fit `type`.
  const StoredTensor& find(const std::vector<std::string>& names, const TensorType& type) const;
  // The same among the checkpoint's own tensors, of any type, or else null.
  const StoredTensor* find_stored(const std::vector<std::string>& names) const;

  // Adds a tensor, or replaces the one of its name. Not thread-safe.
  void put(const StoredTensor& tensor) { tensors_[tensor.name] = tensor; }
  // Gives `find` an adapter's tensors, each under the first of a weight's names. Not thread-safe.
  void adapt(StoredTensors adapted) { adapted_ = std::move(adapted); }

  const Path& path() const { return path_; }
  const StoredTensors& tensors() const { return tensors_; }

 private:
  Path path_;  // the file, or the index of the shards
  StoredTensors tensors_;
  StoredTensors adapted_;
  std::map<std::string, std::string> stored_as_;  // by the other names of shared tensors
};

}  // namespace tinyfuse
