// A safetensors file is a little-endian u64, a JSON header of that many bytes, and then the data.
#include "runtime/safetensors.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "ir/json.h"
#include "support/error.h"
#include "support/text_file.h"

namespace tinyfuse {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used in place");

using Header = nlohmann::json;
using StoredTensors = std::map<std::string, StoredTensor>;

constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kLargestHeader = 100'000'000;
constexpr size_t kCopyBytes = size_t{16} << 20;
constexpr const char* kMetadata = "__metadata__";

struct Format {
  std::string_view name;
  int bytes;
  std::optional<DType> dtype;
};

constexpr std::array<Format, 15> kFormats{{
    {"F32", 4, DType::f32},
    {"F16", 2, DType::f16},
    {"BF16", 2, DType::bf16},
    {"I32", 4, DType::i32},
    {"I64", 8, DType::i64},
    {"BOOL", 1, DType::boolean},
    {"F64", 8, {}},
    {"U64", 8, {}},
    {"U32", 4, {}},
    {"I16", 2, {}},
    {"U16", 2, {}},
    {"I8", 1, {}},
    {"U8", 1, {}},
    {"F8_E4M3", 1, {}},
    {"F8_E5M2", 1, {}},
}};

std::string shape_text(const std::vector<int64_t>& shape) {
  return to_string(Shape(shape.begin(), shape.end()));
}

std::vector<int64_t> sizes_in(const Header& entry, const char* field) {
  const auto is_size = [](const Header& item) {
    return item.is_number_unsigned() && item.get<uint64_t>() < kUnbounded;
  };
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    fail("\"{}\" must be a list of sizes", field);
  }
  return list->get<std::vector<int64_t>>();
}

// The bytes of the data section that one tensor claims.
struct Claim {
  int64_t begin;
  int64_t end;
  std::string name;
};

// Fills in the tensor's type and shape.
Claim read_entry(const std::string& name, const Header& entry, int64_t data_bytes,
                 StoredTensor& tensor) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) fail("\"dtype\" must be the name of a type");
  tensor.format = dtype->get<std::string>();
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
    int64_t bytes = std::ranges::count(tensor.shape, 0) > 0 ? 0 : format->bytes;
    bool overflows = false;
    for (const int64_t extent : tensor.shape) {
      overflows = overflows || __builtin_mul_overflow(bytes, extent, &bytes);
    }
    if (overflows || bytes != range[1] - range[0]) {
      fail("its {} bytes are not the size of {}{}. The header is damaged.", range[1] - range[0],
           tensor.format, shape_text(tensor.shape));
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

StoredTensors read_header(const Path& path, const std::shared_ptr<const MappedFile>& file) {
  const std::string_view bytes(reinterpret_cast<const char*>(file->bytes().data()),
                               file->bytes().size());
  refuse_lfs_pointer(bytes);
  if (bytes.size() < kLengthBytes) {
    fail("it has only {} bytes, so it is cut off or is not a safetensors file", bytes.size());
  }
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > kLargestHeader) {
    const bool is_zip_or_pickle = bytes.starts_with("PK\3\4") || bytes.starts_with("\x80\2");
    if (is_zip_or_pickle) fail("it is not a safetensors file. {}", kHowToConvert);
    fail("it is not a safetensors file: its header would take {} bytes", length);
  }
  if (length > bytes.size() - kLengthBytes) {
    fail(
        "its header takes {} bytes, but the file has only {}. The file is cut off: download or "
        "copy it again.",
        length, bytes.size());
  }
  const Header header = Header::parse(bytes.substr(kLengthBytes, length), nullptr, false);
  if (!header.is_object()) fail("it is not a safetensors file: its header is not a JSON object");

  const auto data_bytes = static_cast<int64_t>(bytes.size() - kLengthBytes - length);
  StoredTensors tensors;
  std::vector<Claim> claims;
  for (const auto& item : header.items()) {
    if (item.key() == kMetadata) continue;
    StoredTensor tensor{path, file};
    claims.push_back(in_place(fmt::format("tensor \"{}\"", item.key()), [&] {
      return read_entry(item.key(), item.value(), data_bytes, tensor);
    }));
    tensor.offset = kLengthBytes + length + claims.back().begin;
    tensors[item.key()] = std::move(tensor);
  }
  check_coverage(std::move(claims), data_bytes);
  return tensors;
}

StoredTensors open_file(const Path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  return in_place(path.string(), [&] { return read_header(path, file); });
}

StoredTensors open_shards(const Path& index_path) {
  std::map<std::string, StoredTensors> shards;
  StoredTensors tensors;
  for (const auto& [name, shard] : read_shard_index(index_path)) {
    const Path path = index_path.parent_path() / shard;
    if (!shards.contains(shard)) shards[shard] = open_file(path);
    const auto tensor = shards[shard].find(name);
    if (tensor == shards[shard].end()) {
      fail("{}: it lacks the tensor \"{}\", which {} places there", path.string(), name,
           index_path.filename().string());
    }
    tensors.insert(*tensor);
  }
  return tensors;
}

// The folder's one file of weights, or the index of its shards.
Path weights_in(const Path& folder) {
  std::error_code ignored;
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (is_present(folder / name)) return folder / name;
  }
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (entry.path().extension() != ".bin") continue;
    fail("{}: it has .bin weights, and tinyfuse reads only safetensors. {}", folder.string(),
         kHowToConvert);
  }
  fail("{}: it has no model.safetensors or model.safetensors.index.json", folder.string());
}

DType supported_type(const std::string& name, const StoredTensor& stored) {
  if (stored.dtype) return *stored.dtype;
  fail("{}: tensor \"{}\" has the type {}. Save it as F32, F16, BF16, I32, I64 or BOOL.",
       stored.path.string(), name, stored.format);
}

Tensor tensor_of(const StoredTensor& stored, DType dtype) {
  // Tensor has no read-only kind. The mapping itself refuses writes.
  auto* data = const_cast<std::byte*>(stored.file->bytes().data()) + stored.offset;
  if (stored.offset % size_of(dtype) == 0) return {dtype, stored.shape, {stored.file, data}};
  Tensor aligned = Tensor::zeros(dtype, stored.shape);
  // GPT-2's own file is unaligned. Pages are given back as they are copied, or the weights would
  // take their memory twice. The mapping is read-only, so a page read again is the same.
  const auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  for (size_t done = 0; done < aligned.bytes(); done += kCopyBytes) {
    const size_t count = std::min(kCopyBytes, aligned.bytes() - done);
    std::memcpy(aligned.data.get() + done, data + done, count);
    const size_t lead = (stored.offset + done) % page;
    ::madvise(data + done - lead, lead + count, MADV_DONTNEED);
  }
  return aligned;
}

}  // namespace

Tensors read_safetensors(const Path& path) {
  Tensors tensors;
  for (const auto& [name, stored] : open_file(path)) {
    tensors[name] = tensor_of(stored, supported_type(name, stored));
  }
  return tensors;
}

void write_safetensors(const Path& path, const Tensors& tensors) {
  Header header = Header::object();
  std::vector<const Tensor*> order;
  size_t end = 0;
  for (const int width : {8, 4, 2, 1}) {  // widest first, so that every tensor is aligned
    for (const auto& [name, tensor] : tensors) {
      if (size_of(tensor.dtype) != width) continue;
      if (name == kMetadata) fail("{}: a tensor cannot be named {}", path.string(), name);
      header[name] = {{"dtype", std::ranges::find(kFormats, tensor.dtype, &Format::dtype)->name},
                      {"shape", tensor.shape},
                      {"data_offsets", {end, end + tensor.bytes()}}};
      end += tensor.bytes();
      order.push_back(&tensor);
    }
  }
  std::string text = header.dump(-1, ' ', false, Header::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  std::string bytes(reinterpret_cast<const char*>(&length), kLengthBytes);
  bytes.reserve(kLengthBytes + length + end);
  bytes += text;
  for (const Tensor* tensor : order) bytes.append(tensor->as<char>(), tensor->bytes());
  write_file(path, bytes);
}

std::map<std::string, std::string> read_shard_index(const Path& path) {
  const std::string text = read_file(path);
  return in_place(path.string(), [&] {
    const Json index = parse_json(text);
    std::map<std::string, std::string> shards;
    for (const auto& [name, value] : index.at("weight_map").object("\"weight_map\"")) {
      const std::string& shard = value.text("the shard of " + in_quotes(name));
      // Judged by name alone, since the hub's cache fills a folder with links to files outside it.
      const Path relative(shard);
      if (shard.empty() || shard.find('\0') != std::string::npos || relative.has_root_path() ||
          std::count(relative.begin(), relative.end(), Path("..")) > 0) {
        fail("the shard of \"{}\" must be a file inside this folder, not \"{}\"", name, shard);
      }
      shards[name] = shard;
    }
    return shards;
  });
}

Checkpoint::Checkpoint(const Path& path) {
  std::error_code ignored;
  path_ = std::filesystem::is_directory(path, ignored) ? weights_in(path) : path;
  const bool sharded = path_.string().ends_with(".index.json");
  tensors_ = sharded ? open_shards(path_) : open_file(path_);
}

const StoredTensor& Checkpoint::find(const std::vector<std::string>& names,
                                     const TensorType& type) const {
  std::string tried;
  for (const std::string& name : names) {
    tried += fmt::format("{}\"{}\"", tried.empty() ? "" : " or ", name);
    const auto entry = tensors_.find(name);
    if (entry == tensors_.end()) continue;
    const StoredTensor& stored = entry->second;
    const TensorType found{supported_type(name, stored),
                           {stored.shape.begin(), stored.shape.end()}};
    const bool converts = is_float(found.dtype) && is_float(type.dtype);
    if (found.shape == type.shape && (converts || found.dtype == type.dtype)) return stored;
    fail(
        "{}: weight \"{}\" is {}, but the graph needs {}. Check that the checkpoint, its "
        "config.json and the graph belong together.",
        stored.path.string(), name, to_string(found), to_string(type));
  }
  fail(
      "{}: it has no weight {}, which the graph needs as {}. Check that the checkpoint, its "
      "config.json and the graph belong together.",
      path_.string(), tried, to_string(type));
}

Tensor Checkpoint::load(const std::vector<std::string>& names, const TensorType& type) const {
  const StoredTensor& stored = find(names, type);
  return convert(tensor_of(stored, stored.dtype.value_or(type.dtype)), type.dtype);
}

void Checkpoint::check(const std::vector<std::string>& names, const TensorType& type) const {
  find(names, type);
}

}  // namespace tinyfuse
