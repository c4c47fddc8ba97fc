// Picks the scheme of the config that a module's tensors fit, and checks them against it.
#include "runtime/weights/find_quantized.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/weights/quantized.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using Sizes = std::vector<int64_t>;

constexpr std::string_view kWeight = "weight";

// What stands in the place of "weight" in the name of each part. Some parts do not exist.
struct Spelling {
  QuantizationMethod method;
  Packing packing;
  std::string_view codes, scales, zeros, group_index, shape;
};

constexpr std::array<Spelling, 6> kSpellings{{
    {QuantizationMethod::gptq, Packing::gptq, "qweight", "scales", "qzeros", "g_idx"},
    {QuantizationMethod::awq, Packing::awq, "qweight", "scales", "qzeros"},
    {QuantizationMethod::compressed_tensors, Packing::rows, "weight_packed", "weight_scale",
     "weight_zero_point", "weight_g_idx", "weight_shape"},
    {QuantizationMethod::compressed_tensors, Packing::none, kWeight, "weight_scale",
     "weight_zero_point", "weight_g_idx"},
    // In spite of its name, this one multiplies the codes too.
    {QuantizationMethod::fp8, Packing::none, kWeight, "weight_scale_inv"},
    {QuantizationMethod::fp8, Packing::none, kWeight, "weight_scale"},
}};

int64_t pieces_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

std::string describe(const StoredTensor& tensor) {
  return fmt::format("tensor {} is {}[{}]", in_quotes(tensor.name), tensor.format,
                     fmt::join(tensor.shape, ", "));
}

// The tensors whose names start with `prefix`.
struct Module {
  const Checkpoint& checkpoint;
  std::string prefix;

  const StoredTensor* find(std::string_view part) const {
    return part.empty() ? nullptr : checkpoint.find_stored({prefix + std::string(part)});
  }
  const StoredTensor& at(std::string_view part) const {
    if (const StoredTensor* tensor = find(part)) return *tensor;
    fail("it lacks its tensor {}.", in_quotes(prefix + std::string(part)));
  }
};

void require_type(const StoredTensor& tensor, const Names& formats) {
  if (std::ranges::count(formats, tensor.format) > 0) return;
  fail("{}, and tinyfuse reads only {} there.", describe(tensor), fmt::join(formats, ", "));
}

[[noreturn]] void refuse_shape(const StoredTensor& tensor, const QuantizedWeight& weight) {
  fail(
      "{}, which does not fit {} outputs and {} inputs as the config quantizes them. Check that "
      "the "
      "checkpoint, its config.json and the graph belong together.",
      describe(tensor), weight.columns, weight.depth);
}

// The reader of headers has checked the size of any type that has a DType. The others take a byte.
bool has_shape(const StoredTensor& tensor, const Sizes& shape) {
  const bool is_short =
      shape[1] == 1 && (tensor.shape == Sizes{shape[0]} || (shape[0] == 1 && tensor.shape.empty()));
  return (tensor.shape == shape || is_short) &&
         (tensor.dtype || tensor.bytes == static_cast<size_t>(shape[0] * shape[1]));
}

Sizes shape_of_codes(const QuantizedWeight& weight, int bits) {
  const int64_t words = pieces_of(weight.depth, 32 / bits);
  if (weight.packing == Packing::awq) return {weight.depth, pieces_of(weight.columns, 32 / bits)};
  if (weight.packing == Packing::gptq) return {words, weight.columns};
  return {weight.columns, weight.packing == Packing::rows ? words : weight.depth};
}

bool has_rows_of_groups(const QuantizedWeight& weight) {
  return weight.packing == Packing::gptq || weight.packing == Packing::awq;
}

// Of the scales, or of zero points that come `per_word` outputs to a word.
Sizes shape_of_scales(const QuantizedWeight& weight, const QuantizationScheme& scheme,
                      int per_word = 1) {
  Sizes shape = {pieces_of(pieces_of(weight.columns, scheme.block_rows), per_word),
                 pieces_of(weight.depth, scheme.group)};
  if (has_rows_of_groups(weight)) std::swap(shape[0], shape[1]);
  return shape;
}

// Where several fit, it asks only for the parts that they all need.
QuantizationScheme choose_scheme(const QuantizedWeight& weight,
                                 std::vector<QuantizationScheme> schemes) {
  for (QuantizationScheme& scheme : schemes) {
    scheme.block_rows = std::min(scheme.block_rows, weight.columns);
    scheme.group = std::min(scheme.group, weight.depth);
  }
  std::erase_if(schemes, [&](const QuantizationScheme& scheme) {
    return weight.stored_codes.shape.size() != 2 ||
           !has_shape(weight.stored_codes, shape_of_codes(weight, scheme.bits));
  });
  if (schemes.empty()) refuse_shape(weight.stored_codes, weight);
  std::erase_if(schemes, [&](const QuantizationScheme& scheme) {
    return !has_shape(weight.stored_scales, shape_of_scales(weight, scheme));
  });
  if (schemes.empty()) refuse_shape(weight.stored_scales, weight);
  QuantizationScheme chosen = schemes.front();
  for (const QuantizationScheme& other : schemes) {
    if (other.group != chosen.group || other.block_rows != chosen.block_rows ||
        (other.bits != chosen.bits && weight.packing != Packing::none))
      fail("its tensors fit several of the config's schemes, which tinyfuse cannot tell apart.");
    chosen.bits = std::max(chosen.bits, other.bits);
    chosen.needs_zeros &= other.needs_zeros;
    chosen.needs_order &= other.needs_order;
  }
  return chosen;
}

std::vector<int64_t> integers_in(const StoredTensor& tensor, int64_t count,
                                 const QuantizedWeight& weight) {
  require_type(tensor, {"I32", "I64"});
  if (tensor.shape != Sizes{count}) refuse_shape(tensor, weight);
  const Tensor wide = convert(tensor.load(), DType::i64);
  return {wide.as<int64_t>(), wide.as<int64_t>() + count};
}

// A g_idx gives each input's group. This gives the inputs sorted by group, unless they are already.
std::vector<int32_t> places_from(const StoredTensor& tensor, const QuantizedWeight& weight) {
  const std::vector<int64_t> group_of = integers_in(tensor, weight.depth, weight);
  // compressed-tensors fills one that it never set with -1.
  if (!has_rows_of_groups(weight) && std::ranges::count(group_of, -1) == weight.depth) return {};
  std::vector<int32_t> places(weight.depth);
  std::iota(places.begin(), places.end(), 0);
  std::ranges::stable_sort(places, {}, [&](int32_t k) { return group_of[k]; });
  for (int64_t j = 0; j < weight.depth; ++j) {
    if (group_of[places[j]] == j / weight.encoding.group) continue;
    fail("tensor {} does not put the inputs into groups 0 to {}, of {} each.",
         in_quotes(tensor.name), weight.groups() - 1, weight.encoding.group);
  }
  if (std::ranges::is_sorted(places)) places.clear();
  return places;
}

void add_zeros(QuantizedWeight& weight, StoredTensor zeros, const QuantizationScheme& scheme) {
  Names formats = has_rows_of_groups(weight) ? Names{} : Names{"I8", "F8_E4M3"};
  if (weight.packing != Packing::none && scheme.block_rows == 1) formats.emplace_back("I32");
  require_type(zeros, formats);
  const Sizes shape = shape_of_scales(weight, scheme, zeros.dtype ? 32 / scheme.bits : 1);
  if (!has_shape(zeros, shape)) refuse_shape(zeros, weight);
  zeros.shape = shape;
  weight.stored_zeros = std::move(zeros);
  const Tensor values = weight.zeros();
  weight.encoding.has_zeros = std::ranges::any_of(std::span(values.as<float>(), values.count()),
                                                  [](float zero) { return zero != 0; });
}

QuantizedWeight read_module(const Module& module, const Spelling& spelling,
                            const QuantizationConfig& config, Sizes shape, bool is_transposed) {
  QuantizedWeight weight{.packing = spelling.packing,
                         .zeros_are_less_one = config.zeros_are_less_one,
                         .stored_codes = module.at(spelling.codes)};
  // GPTQ and AWQ pack either kind of layer alike. The others keep the weight's own shape.
  weight.encoding.depth_axis = is_transposed && has_rows_of_groups(weight) ? 0 : 1;
  weight.columns = shape[1 - weight.encoding.depth_axis];
  weight.depth = shape[weight.encoding.depth_axis];
  require_type(weight.stored_codes, spelling.packing != Packing::none ? Names{"I32"}
                                    : config.method == QuantizationMethod::fp8
                                        ? Names{"F8_E4M3"}
                                        : Names{"I8", "F8_E4M3"});
  weight.stored_scales = module.at(spelling.scales);
  require_type(weight.stored_scales, {"F32", "F16", "BF16"});
  if (const StoredTensor* sizes = module.find(spelling.shape)) {
    if (const Sizes own = integers_in(*sizes, 2, weight); own != shape)
      fail("it is [{}], but the graph needs [{}].", fmt::join(own, ", "), fmt::join(shape, ", "));
  }

  const QuantizationScheme scheme = choose_scheme(weight, config.schemes);
  weight.stored_scales.shape = shape_of_scales(weight, scheme);
  weight.block_rows = scheme.block_rows;
  weight.encoding.group = scheme.group;
  weight.encoding.code = scheme.bits == 4 ? Code::int4 : Code::int8;
  if (weight.stored_codes.format == "F8_E4M3") weight.encoding.code = Code::fp8;
  if (scheme.needs_zeros || module.find(spelling.zeros))
    add_zeros(weight, module.at(spelling.zeros), scheme);
  if ((scheme.needs_order && weight.groups() > 1) || module.find(spelling.group_index))
    weight.places = places_from(module.at(spelling.group_index), weight);
  return weight;
}

// The one whose codes and scales are there, or else one that lacks either; or null.
const Spelling* find_spelling(const Module& module, QuantizationMethod method) {
  const Spelling* incomplete = nullptr;
  for (const Spelling& spelling : kSpellings) {
    if (spelling.method != method) continue;
    const bool has_codes = module.find(spelling.codes) != nullptr;
    const bool has_scales = module.find(spelling.scales) != nullptr;
    if (has_codes && has_scales) return &spelling;
    if (has_codes || (has_scales && !incomplete)) incomplete = &spelling;
  }
  if (incomplete) return incomplete;
  for (const Spelling& other : kSpellings) {
    if (!module.find(other.codes) || !module.find(other.scales)) continue;
    fail("it is stored as {} with {}, but {}.", other.codes, other.scales,
         method == QuantizationMethod::none
             ? "there is no config.json with a quantization_config to say how to read those"
             : "the config's quant_method has no such tensors");
  }
  return nullptr;
}

}  // namespace

std::optional<StoredTensor> find_quantized(const Checkpoint& checkpoint,
                                           const QuantizationConfig& config,
                                           const std::string& name, const Sizes& shape,
                                           bool is_transposed) {
  if (!name.ends_with(kWeight) || shape.size() != 2 || std::ranges::count(shape, 0) > 0)
    return std::nullopt;
  const Module module{checkpoint, name.substr(0, name.size() - kWeight.size())};
  if (const StoredTensor* plain = module.find(kWeight); plain && plain->dtype) return std::nullopt;
  const std::string place =
      fmt::format("{}: quantized weight {}", checkpoint.path().string(), in_quotes(name));
  return with_error_context(place, [&]() -> std::optional<StoredTensor> {
    const Spelling* spelling = find_spelling(module, config.method);
    if (spelling == nullptr) return std::nullopt;
    const auto weight = std::make_shared<const QuantizedWeight>(
        read_module(module, *spelling, config, shape, is_transposed));
    return StoredTensor{.file = weight->stored_codes.file,
                        .name = name,
                        .format = weight->stored_codes.format,
                        .dtype = DType::f32,
                        .shape = shape,
                        .quantized = weight};
  });
}

Names part_names(const QuantizationConfig& config, const std::string& name) {
  if (!name.ends_with(kWeight)) return {};
  const std::string prefix = name.substr(0, name.size() - kWeight.size());
  Names names;
  for (const Spelling& each : kSpellings) {
    if (each.method != config.method) continue;
    for (const auto part : {each.codes, each.scales, each.zeros, each.group_index, each.shape}) {
      if (!part.empty() && part != kWeight) names.push_back(prefix + std::string(part));
    }
  }
  return names;
}

bool is_activation_scale(const QuantizationConfig& config, std::string_view name) {
  if (config.method == QuantizationMethod::none) return false;
  name.remove_prefix(name.rfind('.') + 1);
  for (const std::string_view ending : {"_scale", "_zero_point"}) {
    if (!name.ends_with(ending)) continue;
    constexpr std::array<std::string_view, 8> kScaled = {"input", "output", "activation", "q",
                                                         "k",     "v",      "kv",         "prob"};
    return std::ranges::count(kScaled, name.substr(0, name.size() - ending.size())) > 0;
  }
  return false;
}

}  // namespace tinyfuse
