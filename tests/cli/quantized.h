// Writes quantized checkpoints an element at a time, as each format lays them out.
#pragma once

#include <cmath>
#include <cstring>

#include "ir/encoding.h"
#include "tests/cli/command.h"

namespace tinyfuse::testing {

struct Recipe {
  std::string settings;  // the quantization_config
  std::string layout;    // gptq, gptq_v2, awq, packed, bytes or blocks
  Code code = Code::int4;
  int64_t group = 32;
  bool has_zeros = false;
  bool is_shuffled = false;
  int64_t block_rows = 1;
};

inline const Recipe kGptq = {R"({"quant_method": "gptq", "bits": 4, "group_size": 32})", "gptq"};

// Two layers with 20 outputs and K inputs.
inline constexpr const char* kTwoLayers = R"({
  "format": 1,
  "config": {"K": 1},
  "inputs": {"x": {"dtype": "f32", "shape": [3, "K"]}},
  "weights": {"linear.weight": {"shape": [20, "K"]}, "conv.weight": {"shape": ["K", 20]}},
  "ignored_weights": [],
  "nodes": [
    {"out": "a", "op": "matmul", "in": ["x", {"op": "transpose", "in": ["linear.weight"]}]},
    {"out": "y", "op": "add", "in": ["a", {"op": "matmul", "in": ["x", "conv.weight"]}]}
  ],
  "outputs": ["y"]
})";

// Makes up the parts of one weight, as ir/encoding.h has them, and stores them as its recipe says.
struct MadeUpWeight {
  MadeUpWeight(Recipe how, int64_t outputs, int64_t inputs)
      : recipe(std::move(how)), columns(outputs), depth(inputs) {
    for (int64_t j = 0; j < depth; ++j) order.push_back(static_cast<int32_t>(j));
    std::ranges::stable_sort(order, {}, [&](int32_t k) { return group_of(k); });
  }

  int64_t group_of(int64_t k) const {
    return (recipe.is_shuffled ? k * 7 % depth : k) / recipe.group;
  }
  int64_t code(int64_t n, int64_t k) const {
    const int64_t mixed = (n * 37 + k * 11 + n * k * k) % 257;
    return recipe.code == Code::fp8 ? mixed % 127 - (k % 3 == 0 ? 128 : 0)
                                    : mixed % (2 * half) - half;
  }
  int64_t zero(int64_t n, int64_t g) const {
    return recipe.has_zeros ? (n / recipe.block_rows * 5 + g * 3) % (2 * half) - half : 0;
  }
  double scale(int64_t n, int64_t g) const {
    return static_cast<double>(8 + (n / recipe.block_rows + 3 * g) % 7) / (64.0 * half);
  }
  double value(int64_t n, int64_t k) const {
    auto number = static_cast<double>(code(n, k));
    if (recipe.code == Code::fp8) {
      const int64_t bits = code(n, k) & 127;
      const double fraction = static_cast<double>(bits % 8) / 8;
      number = std::copysign(bits < 8 ? fraction / 64 : (1 + fraction) * std::exp2(bits / 8 - 7),
                             number);
    }
    return (number - static_cast<double>(zero(n, group_of(k)))) * scale(n, group_of(k));
  }

  template <class Element>
  static Tensor matrix(DType dtype, int64_t rows, int64_t width, Element element) {
    Tensor tensor = Tensor::zeros(dtype, {rows, width});
    for (int64_t i = 0; i < rows * width; ++i) tensor.set(i, Scalar(element(i / width, i % width)));
    return tensor;
  }
  Tensor values(bool is_transposed) const {
    if (is_transposed)
      return matrix(DType::f32, depth, columns, [&](auto k, auto n) { return value(n, k); });
    return matrix(DType::f32, columns, depth, [&](auto n, auto k) { return value(n, k); });
  }

  // Packs the `count` elements of each of `lines` into words, which lie along rows or down columns.
  template <class Element>
  Tensor words(int64_t lines, int64_t count, bool is_down, Element element) const {
    const int bits = half == 8 ? 4 : 8;
    const int64_t length = (count * bits + 31) / 32;
    Tensor tensor = Tensor::zeros(DType::i32, {is_down ? length : lines, is_down ? lines : length});
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t word = i * bits / 32;
        const int64_t place = recipe.layout == "awq" ? i % 8 / 2 + i % 2 * 4 : i % (32 / bits);
        tensor.as<uint32_t>()[is_down ? word * lines + line : line * length + word] |=
            static_cast<uint32_t>(element(line, i) + half) << place * bits;
      }
    }
    return tensor;
  }

  Tensors stored() const {
    const auto codes = [&](auto n, auto k) { return code(n, k); };
    const auto zeros = [&](auto g, auto n) { return zero(n, g); };
    Tensor g_idx = matrix(DType::i32, 1, depth, [&](auto, auto k) { return group_of(k); });
    g_idx.shape = {depth};
    Tensors parts;
    if (recipe.layout == "awq" || recipe.layout.starts_with("gptq")) {
      parts["scales"] =
          matrix(DType::f16, groups, columns, [&](auto g, auto n) { return scale(n, g); });
      const Tensor& qzeros = parts["qzeros"] = words(groups, columns, false, zeros);
      for (int64_t i = 0; recipe.layout == "gptq" && i < qzeros.count(); ++i)
        qzeros.as<uint32_t>()[i] -= half == 8 ? 0x11111111 : 0x01010101;
      if (recipe.layout != "awq") parts["g_idx"] = g_idx;
      parts["qweight"] = recipe.layout == "awq" ? words(depth, columns, false,
                                                        [&](auto k, auto n) { return code(n, k); })
                                                : words(columns, depth, true, codes);
      return parts;
    }
    const int64_t step = recipe.block_rows;
    const int64_t blocks = (columns + step - 1) / step;
    Tensor& scales = parts[recipe.layout == "blocks" ? "weight_scale_inv" : "weight_scale"];
    scales =
        matrix(DType::bf16, blocks, groups, [&](auto b, auto g) { return scale(b * step, g); });
    if (scales.count() == 1) scales.shape = {};
    if (recipe.is_shuffled) parts["weight_g_idx"] = g_idx;
    if (recipe.layout == "packed") {
      parts["weight_packed"] = words(columns, depth, false, codes);
      parts["weight_shape"] =
          matrix(DType::i64, 1, 2, [&](auto, auto i) { return i ? depth : columns; });
      parts["weight_shape"].shape = {2};
      if (recipe.has_zeros) parts["weight_zero_point"] = words(groups, columns, true, zeros);
      return parts;
    }
    parts["weight"] = matrix(DType::i8, columns, depth, codes);
    if (recipe.has_zeros) {
      parts["weight_zero_point"] =
          matrix(DType::i8, blocks, groups, [&](auto b, auto g) { return zero(b * step, g); });
    }
    return parts;
  }

  Recipe recipe;
  int64_t columns;
  int64_t depth;
  int64_t groups = (depth + recipe.group - 1) / recipe.group;
  int64_t half = recipe.code == Code::int4 ? 8 : 128;
  std::vector<int32_t> order;
};

// Has the folder `quantized`, and `plain` with the same values in f32.
template <class Machine>
struct WithQuantized : Machine {
  // Both hold kTwoLayers, and x is its input. 76 inputs fill neither words nor groups.
  MadeUpWeight write_two_layers(const Recipe& recipe, int64_t depth = 76) {
    this->config = {{"K", depth}};
    this->weights = stored = {};
    const bool packs_conv = recipe.layout == "awq" || recipe.layout.starts_with("gptq");
    quantize("conv.",
             packs_conv ? MadeUpWeight(recipe, 20, depth) : MadeUpWeight(recipe, depth, 20),
             packs_conv);
    MadeUpWeight linear(recipe, 20, depth);
    quantize("linear.", linear, false);
    save();
    for (const char* name : {"quantized", "plain"})
      write_file(this->at(name) / "graph.json", kTwoLayers);
    write_safetensors(this->at("x"), {{"x", random_floats("x", DType::f32, {3, depth}, 0, 1)}});
    return linear;
  }

  void quantize(const std::string& module, const MadeUpWeight& weight, bool is_transposed) {
    stored.erase(module + "weight");
    for (const auto& [part, tensor] : weight.stored()) stored[module + part] = tensor;
    this->weights[module + "weight"] = weight.values(is_transposed);
    settings = json::parse(weight.recipe.settings);
    byte_format = weight.recipe.code == Code::fp8 ? "F8_E4M3" : "I8";
  }

  // The writer knows no type of one byte but BOOL, so the header is corrected afterwards.
  void save() const {
    for (const char* name : {"quantized", "plain"})
      std::filesystem::create_directory(this->at(name));
    write_file(this->at("plain/config.json"), this->config.dump());
    write_safetensors(this->at("plain/model.safetensors"), this->weights);
    json whole = this->config;
    whole["quantization_config"] = settings;
    write_file(this->at("quantized/config.json"), whole.dump());
    Tensors tensors = stored;
    for (auto& [name, tensor] : tensors) {
      if (tensor.dtype == DType::i8) tensor.dtype = DType::boolean;
    }
    const Path file = this->at("quantized/model.safetensors");
    write_safetensors(file, tensors);
    const std::string bytes = read_file(file);
    uint64_t length = 0;
    std::memcpy(&length, bytes.data(), 8);
    json header = json::parse(bytes.substr(8, length));
    for (json& entry : header) {
      if (entry["dtype"] == "BOOL") entry["dtype"] = byte_format;
    }
    const std::string data = bytes.substr(8 + length);
    length = header.dump().size();
    write_file(file, std::string(reinterpret_cast<const char*>(&length), 8) + header.dump() + data);
  }

  Tensors stored = this->weights;
  json settings;
  std::string byte_format;
};

}  // namespace tinyfuse::testing
