// Reads a safetensors file, converts each tensor, and unpacks the weight that it may have
// quantized. Bytes that start with a brace are read as the index of a checkpoint's shards instead.
#include "runtime/weights/checkpoint.h"
#include "runtime/weights/find_quantized.h"
#include "tests/libfuzzer/harness.h"
#include "tests/testing.h"

namespace tinyfuse::harness {
namespace {

std::string file_of(const std::string& header, size_t data_bytes, char byte = 1) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, byte);
}

// The tensor `config` holds no data, and the type that it names is a quantization_config.
void read_quantized(const Checkpoint& checkpoint) {
  const StoredTensor* config = checkpoint.find_stored({"config"});
  if (config == nullptr) return;
  const std::vector<int64_t> shape = {2, 8};
  const auto weight = find_quantized(
      checkpoint, read_quantization_config(parse_json(config->format)), "weight", shape, false);
  if (weight && weight->load().shape != shape) internal_error("the weight has another shape");
}

std::string quantized_file(const std::string& config, const std::string& tensors, size_t bytes) {
  return file_of(fmt::format(R"({{"config":{{"dtype":{},"shape":[0],"data_offsets":[0,0]}},{}}})",
                             in_quotes(config), tensors),
                 bytes, 0);
}

}  // namespace

std::vector<std::string> seeds() {
  return {
      file_of(R"({"a":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]}} )", 8),
      file_of(R"({"__metadata__":{"format":"pt","tied":"h"},)"
              R"("h":{"dtype":"F16","shape":[],"data_offsets":[0,2]},)"
              R"("\u00e9":{"dtype":"BF16","shape":[3,0,9],"data_offsets":[2,2]},)"
              R"("m":{"dtype":"BOOL","shape":[1],"data_offsets":[2,3]},)"
              R"("u":{"dtype":"U8","shape":[1],"data_offsets":[3,4]}})",
              4),
      file_of(R"({"i":{"dtype":"I64","shape":[1],"data_offsets":[4,12]},)"
              R"("j":{"dtype":"I32","shape":[1],"data_offsets":[0,4]}})",
              12),
      quantized_file(R"({"quant_method":"gptq","group_size":8,"dynamic":{"a":{"bits":8}}})",
                     R"("qweight":{"dtype":"I32","shape":[1,2],"data_offsets":[0,8]},)"
                     R"("qzeros":{"dtype":"I32","shape":[1,1],"data_offsets":[8,12]},)"
                     R"("scales":{"dtype":"F16","shape":[1,2],"data_offsets":[12,16]},)"
                     R"("g_idx":{"dtype":"I32","shape":[8],"data_offsets":[16,48]})",
                     48),
      quantized_file(R"({"quant_method":"awq","group_size":4})",
                     R"("qweight":{"dtype":"I32","shape":[8,1],"data_offsets":[0,32]},)"
                     R"("qzeros":{"dtype":"I32","shape":[2,1],"data_offsets":[32,40]},)"
                     R"("scales":{"dtype":"F16","shape":[2,2],"data_offsets":[40,48]})",
                     48),
      quantized_file(
          R"({"quant_method":"compressed-tensors","config_groups":{"a":{"weights":{}}}})",
          R"("weight_packed":{"dtype":"I32","shape":[2,2],"data_offsets":[0,16]},)"
          R"("weight_scale":{"dtype":"F16","shape":[],"data_offsets":[16,18]},)"
          R"("weight_zero_point":{"dtype":"I8","shape":[1],"data_offsets":[18,19]})",
          19),
      quantized_file(R"({"quant_method":"fp8","weight_block_size":[2,5]})",
                     R"("weight":{"dtype":"F8_E4M3","shape":[2,8],"data_offsets":[0,16]},)"
                     R"("weight_scale_inv":{"dtype":"F32","shape":[1,2],"data_offsets":[16,24]})",
                     24),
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
  read_quantized(checkpoint);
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
