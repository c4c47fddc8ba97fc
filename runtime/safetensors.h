// Reading and writing safetensors files, and finding weights in a checkpoint made of them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/tensor.h"
#include "support/files.h"

namespace tinyfuse {

// The tensors stay in the mapped file, read-only, unless their data is not aligned.
Tensors read_safetensors(const Path& path);
void write_safetensors(const Path& path, const Tensors& tensors);

// The file that holds each tensor, by a model.safetensors.index.json.
std::map<std::string, std::string> read_shard_index(const Path& path);

inline constexpr const char* kHowToConvert =
    "To convert PyTorch's .bin weights, load the model with transformers and call "
    "save_pretrained(FOLDER).";

// A tensor in a file whose header has been checked.
struct StoredTensor {
  Path path;
  std::shared_ptr<const MappedFile> file;
  std::string format;          // as the file spells it, such as "F32"
  std::optional<DType> dtype;  // none for a type that tinyfuse lacks
  std::vector<int64_t> shape;
  size_t offset = 0;  // from the start of the file
};

// Safe to use from several threads at once.
class Checkpoint {
 public:
  // A file, or a folder with model.safetensors or model.safetensors.index.json.
  explicit Checkpoint(const Path& path);

  // The first of `names` that is there, converted if it has another float type. Throws an Error if
  // none is, or if it does not fit `type`. The tensor may outlive the checkpoint. Unaligned data
  // is copied on every call, so a caller that needs it again should keep it.
  Tensor load(const std::vector<std::string>& names, const TensorType& type) const;
  // Throws as `load` would, and reads no data.
  void check(const std::vector<std::string>& names, const TensorType& type) const;

 private:
  const StoredTensor& find(const std::vector<std::string>& names, const TensorType& type) const;

  Path path_;  // the file, or the index of the shards
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace tinyfuse
