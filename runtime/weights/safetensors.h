// Reads and writes safetensors files.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/tensor.h"
#include "support/io/input_file.h"

namespace tinyfuse {

Tensors read_safetensors(const Path& path);
void write_safetensors(const Path& path, const Tensors& tensors);

inline constexpr const char* kHowToConvert =
    "To convert PyTorch's .bin weights, load the model with transformers and call "
    "save_pretrained(FOLDER).";

struct LowRankUpdate;
struct QuantizedWeight;

// A tensor in a file whose header has been checked.
struct StoredTensor {
  std::shared_ptr<const InputFile> file;
  std::string name;
  std::string format;          // as the file spells it, such as "F32"
  std::optional<DType> dtype;  // none for a type that tinyfuse lacks
  std::vector<int64_t> shape;
  size_t offset = 0;  // of its data, in the file
  size_t bytes = 0;
  std::vector<std::string> other_names;  // of tensors that shared its memory when it was saved
  // Of an adapter. With one, the values are not the file's bytes: load() gives their sum, in f32.
  std::shared_ptr<const LowRankUpdate> update;
  // With this, it has no bytes of its own: load() unpacks other tensors, and gives f32.
  std::shared_ptr<const QuantizedWeight> quantized;

  // These throw an Error for a type that tinyfuse lacks.
  TensorType type() const;
  Tensor load() const;  // into memory of its own

  std::string hash() const;  // of its bytes or its parts, and of its update
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Reads only the header.
StoredTensors open_safetensors(const Path& path);

}  // namespace tinyfuse
