// Reads and writes safetensors: a little-endian u64, a JSON header of that size, then the data.
#include "runtime/weights/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "runtime/weights/low_rank.h"
#include "runtime/weights/quantized.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/io/text_file.h"
#include "support/json.h"

namespace tinyfuse {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are copied as they are");

constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kLargestHeader = 100'000'000;
constexpr size_t kMaxHeaderValues = 2'000'000;
constexpr size_t kMaxRank = 16;
constexpr int64_t kMaxTensorBytes = int64_t{1} << 44;
constexpr size_t kOpeningBytes = 64;  // enough to tell what kind of file it is
constexpr const char* kMetadata = "__metadata__";

struct Format {
  std::string_view name;
  DType dtype;
};

// A tensor of any other type is an error only if it is read.
constexpr std::array<Format, 6> kFormats{{
    {"F32", DType::f32},
    {"F16", DType::f16},
    {"BF16", DType::bf16},
    {"I32", DType::i32},
    {"I64", DType::i64},
    {"BOOL", DType::boolean},
}};

std::vector<int64_t> sizes_in(const Json& entry, const char* field) {
  const auto is_size = [](const Json& item) {
    const auto* size = item.get_if<int64_t>();
    return size != nullptr && *size >= 0 && *size < kUnbounded;
  };
  const auto* list = entry[field].get_if<Json::List>();
  if (list == nullptr || !std::ranges::all_of(*list, is_size))
    fail("\"{}\" must be a list of sizes", field);
  std::vector<int64_t> sizes;
  for (const Json& item : *list) sizes.push_back(item.integer(field));
  return sizes;
}

// The other sizes of an empty tensor count towards the limit too, since they make its strides.
int64_t bytes_of(DType dtype, const std::vector<int64_t>& shape) {
  if (shape.size() > kMaxRank) fail("rank {} is over the limit of {}.", shape.size(), kMaxRank);
  int64_t bytes = size_of(dtype);
  for (const int64_t extent : shape) {
    if (extent > kMaxTensorBytes / bytes)
      fail("a tensor of shape [{}] is over the limit of 16 TiB.", fmt::join(shape, ", "));
    bytes *= std::max<int64_t>(extent, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

// The bytes of the data section that one tensor claims.
struct Claim {
  int64_t begin;
  int64_t end;
  std::string name;
};

// Fills in the tensor's type and shape.
Claim read_entry(const std::string& name, const Json& entry, int64_t data_bytes,
                 StoredTensor& tensor) {
  const auto* dtype = entry["dtype"].get_if<std::string>();
  if (dtype == nullptr) fail("\"dtype\" must be the name of a type");
  tensor.format = *dtype;
  tensor.shape = sizes_in(entry, "shape");
  const std::vector<int64_t> range = sizes_in(entry, "data_offsets");
  if (range.size() != 2 || range[0] > range[1]) fail("\"data_offsets\" must be a start and an end");
  if (range[1] > data_bytes) {
    fail(
        "its data ends at byte {}, but the file has only {} bytes of data. The file is cut off: "
        "download or copy it again.",
        range[1], data_bytes);
  }
  const auto format = std::ranges::find(kFormats, tensor.format, &Format::name);
  if (format != kFormats.end()) {
    tensor.dtype = format->dtype;
    if (bytes_of(format->dtype, tensor.shape) != range[1] - range[0]) {
      fail("its {} bytes are not the size of {}[{}]. The header is damaged.", range[1] - range[0],
           tensor.format, fmt::join(tensor.shape, ", "));
    }
  }
  return {range[0], range[1], name};
}

// The format has the tensors cover the data exactly.
void check_coverage(std::vector<Claim> claims, int64_t data_bytes) {
  std::ranges::sort(claims, {},
                    [](const Claim& claim) { return std::pair(claim.begin, claim.end); });
  int64_t end = 0;
  for (const Claim& claim : claims) {
    if (claim.begin != end) {
      fail("tensor \"{}\": its data {} the data before it. The header is damaged.", claim.name,
           claim.begin < end ? "overlaps" : "leaves a gap after");
    }
    end = claim.end;
  }
  if (end != data_bytes) {
    fail("{} bytes follow the last tensor. The file is damaged.", data_bytes - end);
  }
}

Json parse_header(std::string_view text) {
  constexpr const char* kNoObject = "it is not a safetensors file: its header is not a JSON object";
  Json header = with_error_context(kNoObject, [&] {
    return parse_json(text,
                      {.comments = false, .unique_depth = 0, .most_values = kMaxHeaderValues});
  });
  // The parser takes a NUL for the end of the text.
  if (!header.get_if<Json::Object>() || text.find('\0') != std::string_view::npos)
    throw Error(kNoObject);
  return header;
}

// Of tensors that share memory, such as tied weights, safetensors' save_model stores one. It maps
// the names of the others to that one's in the metadata.
void add_shared_names(const Json& metadata, StoredTensors& tensors) {
  if (!metadata.get_if<Json::Object>()) return;
  for (const auto& [name, value] : metadata.object(kMetadata)) {
    const auto* other = value.get_if<std::string>();
    const auto kept = other ? tensors.find(*other) : tensors.end();
    if (kept != tensors.end()) kept->second.other_names.push_back(name);
  }
}

StoredTensors read_header(const std::shared_ptr<const InputFile>& file) {
  const std::string bytes = file->read(0, std::min(kOpeningBytes, file->size()));
  refuse_lfs_pointer(bytes);
  refuse_gguf(bytes);
  if (bytes.size() < kLengthBytes) {
    fail("it has only {} bytes, so it is cut off or is not a safetensors file", bytes.size());
  }
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > kLargestHeader) {
    const bool is_zip_or_pickle = bytes.starts_with("PK\3\4") || bytes.starts_with("\x80\2");
    if (is_zip_or_pickle) fail("it is not a safetensors file. {}", kHowToConvert);
    fail("it is not a safetensors file: its header would take {} bytes, over the limit of 100 MB",
         length);
  }
  if (length > file->size() - kLengthBytes) {
    fail(
        "its header takes {} bytes, but the file has only {}. The file is cut off: download or "
        "copy it again.",
        length, file->size());
  }
  const Json header = parse_header(file->read(kLengthBytes, length));
  const size_t data_start = kLengthBytes + length;
  const auto data_bytes = static_cast<int64_t>(file->size() - data_start);
  StoredTensors tensors;
  std::vector<Claim> claims;
  for (const auto& item : header.object("its header")) {
    if (item.key == kMetadata) continue;
    if (tensors.contains(item.key))
      fail("tensor {}: it is listed twice. The header is damaged.", in_quotes(item.key));
    StoredTensor tensor{file, item.key};
    claims.push_back(with_error_context(fmt::format("tensor \"{}\"", item.key), [&] {
      return read_entry(item.key, item.value, data_bytes, tensor);
    }));
    tensor.offset = data_start + claims.back().begin;
    tensor.bytes = claims.back().end - claims.back().begin;
    tensors[item.key] = std::move(tensor);
  }
  check_coverage(std::move(claims), data_bytes);
  add_shared_names(header[kMetadata], tensors);
  return tensors;
}

}  // namespace

StoredTensors open_safetensors(const Path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  return with_error_context(path.string(), [&] { return read_header(file); });
}

TensorType StoredTensor::type() const {
  if (dtype) return {*dtype, {shape.begin(), shape.end()}};
  fail("{}: tensor \"{}\" has the type {}. Save it as F32, F16, BF16, I32, I64 or BOOL.",
       file->path().string(), name, format);
}

Tensor StoredTensor::load() const {
  Tensor tensor = quantized ? quantized->values() : Tensor::zeros(type().dtype, shape);
  if (!quantized) file->read(offset, {tensor.data.get(), bytes});
  return update ? update->added_to(tensor) : tensor;
}

std::string StoredTensor::hash() const {
  return (quantized ? quantized->hash() : hash_hex(*file, offset, bytes)) +
         (update ? update->hash() : "");
}

Tensors read_safetensors(const Path& path) {
  Tensors tensors;
  for (const auto& [name, stored] : open_safetensors(path)) tensors[name] = stored.load();
  return tensors;
}

void write_safetensors(const Path& path, const Tensors& tensors) {
  Json::Object header;
  std::vector<const Tensor*> order;
  size_t end = 0;
  for (const int width : {8, 4, 2, 1}) {  // widest first, so that every tensor is aligned
    for (const auto& [name, tensor] : tensors) {
      if (size_of(tensor.dtype) != width) continue;
      if (name == kMetadata) fail("{}: a tensor cannot be named {}", path.string(), name);
      header.emplace_back(
          name,
          Json::Object{{"dtype", std::ranges::find(kFormats, tensor.dtype, &Format::dtype)->name},
                       {"shape", tensor.shape},
                       {"data_offsets", std::array{end, end + tensor.bytes()}}});
      end += tensor.bytes();
      order.push_back(&tensor);
    }
  }
  std::string text = to_line({std::move(header)});
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  std::string bytes(reinterpret_cast<const char*>(&length), kLengthBytes);
  bytes.reserve(kLengthBytes + length + end);
  bytes += text;
  for (const Tensor* tensor : order) bytes.append(tensor->as<char>(), tensor->bytes());
  write_file(path, bytes);
}

}  // namespace tinyfuse
