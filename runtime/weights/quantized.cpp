// Turns every packing into rows of words, and those into a byte for each code, a word at a time.
#include "runtime/weights/quantized.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "support/error.h"
#include "support/hash.h"
#include "support/phrases.h"

namespace tinyfuse {
namespace {

constexpr int64_t kTile = 16;                                         // the words in a cache line
constexpr std::array<int, 8> kAwqOutputs = {0, 2, 4, 6, 1, 3, 5, 7};  // by their place in a word

// Of a matrix with elements of 4 bytes.
template <class T>
Tensor transposed(const Tensor& matrix) {
  const int64_t rows = matrix.shape[0];
  const int64_t width = matrix.shape[1];
  Tensor result = Tensor::zeros(matrix.dtype, {width, rows});
  const T* from = matrix.as<T>();
  T* to = result.as<T>();
  for (int64_t left = 0; left < width; left += kTile) {
    for (int64_t top = 0; top < rows; top += kTile) {
      const int64_t bottom = std::min(top + kTile, rows);
      for (int64_t x = left; x < std::min(left + kTile, width); ++x) {
        for (int64_t y = top; y < bottom; ++y) to[x * rows + y] = from[y * width + x];
      }
    }
  }
  return result;
}

// Swaps the two off-diagonal quarters of each 2 x 2 arrangement of blocks, from large to small.
void transpose_nibbles(std::array<uint32_t, 8>& words) {
  const auto swap_blocks = [&](int size, uint32_t mask) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if ((i & size) != 0) continue;
      const uint32_t difference = ((words[i] >> 4 * size) ^ words[i + size]) & mask;
      words[i] ^= difference << 4 * size;
      words[i + size] ^= difference;
    }
  };
  swap_blocks(4, 0x0000ffff);
  swap_blocks(2, 0x00ff00ff);
  swap_blocks(1, 0x0f0f0f0f);
}

// From AWQ's words [K, N / 8] to words [N, K / 8], with N rounded up.
Tensor rows_from_awq(const Tensor& packed) {
  const Tensor by_output = transposed<uint32_t>(packed);
  const int64_t depth = packed.shape[0];
  const int64_t width = (depth + 7) / 8;
  Tensor result = Tensor::zeros(DType::i32, {8 * packed.shape[1], width});
  for (int64_t eight = 0; eight < packed.shape[1]; ++eight) {
    const uint32_t* from = by_output.as<uint32_t>() + eight * depth;
    uint32_t* to = result.as<uint32_t>() + 8 * eight * width;
    for (int64_t x = 0; x < width; ++x) {
      std::array<uint32_t, 8> words{};
      std::copy_n(from + 8 * x, std::min<int64_t>(8, depth - 8 * x), words.begin());
      transpose_nibbles(words);
      for (int i = 0; i < 8; ++i) to[kAwqOutputs[i] * width + x] = words[i];
    }
  }
  return result;
}

// Gives the first `rows` x `count` codes, less 8 or 128.
Tensor unpack_rows(const Tensor& words, Code code, int64_t rows, int64_t count) {
  const int64_t width = words.shape[1];
  Tensor result = Tensor::zeros(DType::i8, {rows, count});
  std::vector<uint64_t> line(width);
  auto* bytes = reinterpret_cast<std::byte*>(line.data());
  for (int64_t row = 0; row < rows; ++row) {
    const uint32_t* from = words.as<uint32_t>() + row * width;
    for (int64_t x = 0; code == Code::int8 && x < width; ++x) {
      const uint32_t four = from[x] ^ 0x80808080U;
      std::memcpy(bytes + 4 * x, &four, sizeof four);
    }
    for (int64_t x = 0; code == Code::int4 && x < width; ++x) {
      uint64_t eight = from[x];
      eight = (eight | eight << 16) & 0x0000ffff0000ffffU;
      eight = (eight | eight << 8) & 0x00ff00ff00ff00ffU;
      eight = (eight | eight << 4) & 0x0f0f0f0f0f0f0f0fU;
      line[x] = (eight + 0x7878787878787878U) ^ 0x8080808080808080U;  // which borrows from no byte
    }
    std::memcpy(result.data.get() + row * count, bytes, count);
  }
  return result;
}

// The number that each byte stands for.
const std::array<float, 256>& numbers_of(bool is_fp8) {
  static const auto tables = [] {
    std::array<std::array<float, 256>, 2> both{};
    for (int byte = 0; byte < 256; ++byte) {
      both[0][byte] = static_cast<int8_t>(byte);
      both[1][byte] = from_fp8_bits(byte);
    }
    return both;
  }();
  return tables[is_fp8 ? 1 : 0];
}

[[noreturn]] void refuse_not_finite(const StoredTensor& tensor, int64_t element) {
  fail(
      "{}: tensor {} is not finite at its element {}. The file is damaged: use another checkpoint.",
      tensor.file->path().string(), in_quotes(tensor.name), element);
}

// Of a tensor of I8 or F8_E4M3.
Tensor load_bytes(const StoredTensor& stored) {
  Tensor tensor = Tensor::zeros(DType::i8, stored.shape);
  stored.file->read(stored.offset, {tensor.data.get(), stored.bytes});
  if (stored.format == "I8") return tensor;
  const std::string_view bytes(tensor.as<char>(), stored.bytes);
  const size_t nan = std::min(bytes.find('\x7f'), bytes.find('\xff'));
  if (nan != std::string_view::npos) refuse_not_finite(stored, static_cast<int64_t>(nan));
  return tensor;
}

Tensor load_floats(const StoredTensor& stored) {
  if (stored.dtype) {
    Tensor tensor = convert(stored.load(), DType::f32);
    const std::span values(tensor.as<float>(), tensor.count());
    const auto bad = std::ranges::find_if(values, [](float x) { return !std::isfinite(x); });
    if (bad != values.end()) refuse_not_finite(stored, bad - values.begin());
    return tensor;
  }
  const Tensor bytes = load_bytes(stored);
  const std::array<float, 256>& numbers = numbers_of(stored.format != "I8");
  Tensor tensor = Tensor::zeros(DType::f32, stored.shape);
  std::transform(bytes.as<uint8_t>(), bytes.as<uint8_t>() + stored.bytes, tensor.as<float>(),
                 [&](uint8_t byte) { return numbers[byte]; });
  return tensor;
}

// Repeats the row of each block for its outputs.
Tensor for_each_output(const QuantizedWeight& weight, const Tensor& blocks) {
  const int64_t groups = weight.groups();
  Tensor result = Tensor::zeros(DType::f32, {weight.columns, groups});
  for (int64_t n = 0; n < weight.columns; ++n) {
    std::copy_n(blocks.as<float>() + n / weight.block_rows * groups, groups,
                result.as<float>() + n * groups);
  }
  return result;
}

Tensor codes_in_stored_order(const QuantizedWeight& weight) {
  const StoredTensor& stored = weight.stored_codes;
  const Code code = weight.encoding.code;
  if (weight.packing != Packing::none) {
    Tensor words = stored.load();
    if (weight.packing == Packing::gptq) words = transposed<uint32_t>(words);
    if (weight.packing == Packing::awq) words = rows_from_awq(words);
    return unpack_rows(words, code, weight.columns, weight.depth);
  }
  Tensor codes = load_bytes(stored);
  const auto is_wide = [](int8_t each) { return each < -8 || each > 7; };
  if (code == Code::int4 &&
      std::ranges::any_of(std::span(codes.as<int8_t>(), stored.bytes), is_wide))
    fail("{}: tensor {} has codes beyond the 4 bits of its config.", stored.file->path().string(),
         in_quotes(stored.name));
  return codes;
}

}  // namespace

Tensor dequantize(const QuantizedParts& parts, const StoredEncoding& encoding) {
  const std::array<float, 256>& numbers = numbers_of(encoding.code == Code::fp8);
  const int64_t depth = parts.codes.shape[1];
  const int64_t groups = parts.scales.shape[1];
  const int32_t* order = parts.order ? parts.order->as<int32_t>() : nullptr;
  Tensor result = Tensor::zeros(DType::f32, parts.codes.shape);
  for (int64_t n = 0; n < result.shape[0]; ++n) {
    const uint8_t* codes = parts.codes.as<uint8_t>() + n * depth;
    float* values = result.as<float>() + n * depth;
    for (int64_t g = 0; g < groups; ++g) {
      const float scale = parts.scales.as<float>()[n * groups + g];
      const float zero = parts.zeros ? parts.zeros->as<float>()[n * groups + g] : 0;
      const int64_t end = std::min((g + 1) * encoding.group, depth);
      for (int64_t j = g * encoding.group; j < end; ++j)
        values[order ? order[j] : j] = (numbers[codes[j]] - zero) * scale;
    }
  }
  return encoding.depth_axis == 0 ? transposed<float>(result) : result;
}

Tensor QuantizedWeight::codes() const {
  Tensor codes = codes_in_stored_order(*this);
  if (places.empty()) return codes;
  std::vector<int8_t> stored(depth);
  for (int64_t n = 0; n < columns; ++n) {
    int8_t* row = codes.as<int8_t>() + n * depth;
    std::copy_n(row, depth, stored.begin());
    std::ranges::transform(places, row, [from = stored.data()](int32_t k) { return from[k]; });
  }
  return codes;
}

Tensor QuantizedWeight::scales() const {
  const Tensor stored = load_floats(stored_scales);
  const bool is_by_group = packing == Packing::gptq || packing == Packing::awq;
  return is_by_group ? transposed<float>(stored) : for_each_output(*this, stored);
}

Tensor QuantizedWeight::zeros() const {
  const StoredTensor& stored = stored_zeros.value();
  if (stored.dtype != DType::i32) return for_each_output(*this, load_floats(stored));
  Tensor words = stored.load();
  if (packing == Packing::awq)
    return convert(unpack_rows(rows_from_awq(words), Code::int4, columns, groups()), DType::f32);
  if (packing == Packing::rows) words = transposed<uint32_t>(words);
  if (zeros_are_less_one) {
    // GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
    for (uint32_t& word : std::span(words.as<uint32_t>(), words.count()))
      word += encoding.code == Code::int4 ? 0x11111111U : 0x01010101U;
  }
  return transposed<float>(
      convert(unpack_rows(words, encoding.code, groups(), columns), DType::f32));
}

Tensor QuantizedWeight::order() const {
  Tensor tensor = Tensor::zeros(DType::i32, {std::ssize(places)});
  std::ranges::copy(places, tensor.as<int32_t>());
  return tensor;
}

Tensor QuantizedWeight::values() const {
  QuantizedParts parts{codes(), scales()};
  if (encoding.has_zeros) parts.zeros = zeros();
  if (!places.empty()) parts.order = order();
  return dequantize(parts, encoding);
}

std::string QuantizedWeight::hash() const {
  const Tensor sorted = order();
  return fmt::format("{}x{} {} {}{} {}{} {}", block_rows, encoding.group, stored_codes.hash(),
                     stored_scales.format, stored_scales.hash(),
                     stored_zeros ? stored_zeros->hash() : "", zeros_are_less_one ? "+1" : "",
                     hash_hex({sorted.as<char>(), sorted.bytes()}));
}

}  // namespace tinyfuse
