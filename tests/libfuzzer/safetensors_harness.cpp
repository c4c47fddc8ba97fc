// Reads a safetensors file, and converts each tensor. Bytes that start with a brace are read as the
// index of a checkpoint's shards instead.
#include "runtime/weights/checkpoint.h"
#include "tests/libfuzzer/harness.h"
#include "tests/testing.h"

namespace tinyfuse::harness {
namespace {

std::string file_of(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, '\1');
}

}  // namespace

std::vector<std::string> seeds() {
  return {file_of(R"({"a":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]}} )", 8),
          file_of(R"({"__metadata__":{"format":"pt","tied":"h"},)"
                  R"("h":{"dtype":"F16","shape":[],"data_offsets":[0,2]},)"
                  R"("\u00e9":{"dtype":"BF16","shape":[3,0,9],"data_offsets":[2,2]},)"
                  R"("m":{"dtype":"BOOL","shape":[1],"data_offsets":[2,3]},)"
                  R"("u":{"dtype":"U8","shape":[1],"data_offsets":[3,4]}})",
                  4),
          file_of(R"({"i":{"dtype":"I64","shape":[1],"data_offsets":[4,12]},)"
                  R"("j":{"dtype":"I32","shape":[1],"data_offsets":[0,4]}})",
                  12),
          R"({"metadata":{"total_size":8},"weight_map":{"a":"./1.safetensors","b":"x/2"}})"};
}

void read(std::string_view bytes) {
  static const testing::TemporaryFolder folder;
  const Path path = folder.path / "file";
  write_file(path, bytes);
  if (bytes.starts_with("{\"")) {
    for (const auto& [name, shard] : read_shard_index(path)) {
      const Path inside = (folder.path / shard).lexically_normal().lexically_relative(folder.path);
      if (inside.empty() || *inside.begin() == "..") internal_error("{} is outside", shard);
    }
    return;
  }
  const Checkpoint checkpoint(path);
  for (const auto& [name, stored] : open_safetensors(path)) {
    if (!stored.dtype) continue;
    const Tensor tensor = checkpoint.find({name}, stored.type()).load();
    if (tensor.bytes() != stored.bytes) internal_error("{} has another size", name);
    convert(tensor, tensor.dtype == DType::f32 ? DType::f16 : DType::f32);
    for (const std::string& other : stored.other_names) {
      if (!checkpoint.find_stored({other})) internal_error("{} is not found", other);
    }
  }
}

}  // namespace tinyfuse::harness
