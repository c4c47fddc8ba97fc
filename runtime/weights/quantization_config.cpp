// Lists the schemes of each quant_method, and refuses the settings that would change the result.
#include "runtime/weights/quantization_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "support/error.h"

namespace tinyfuse {
namespace {

using Scheme = QuantizationScheme;

constexpr size_t kMostSchemes = 10'000;  // since each weight is tried against all

[[noreturn]] void refuse_setting(const Json& settings, std::string_view key, std::string_view why) {
  constexpr size_t kLongest = 80;
  const std::string value = to_line(settings[key]);
  fail("{}{} is not supported: {}.", key, value.size() > kLongest ? "" : " = " + value, why);
}

bool is_set(const Json& value) {
  const auto* members = value.get_if<Json::Object>();
  const auto* flag = value.get_if<bool>();
  return members ? !members->empty() : flag ? *flag : !value.is_null();
}

void refuse_if_set(const Json& settings, const Names& keys, std::string_view why) {
  for (const std::string& key : keys) {
    if (is_set(settings[key])) refuse_setting(settings, key, why);
  }
}

// The value, in lower case, of the first of `keys` that is there. The first choice is the default.
std::string choice_at(const Json& settings, const Names& keys, const Names& choices) {
  for (const std::string& key : keys) {
    if (settings[key].is_null()) continue;
    std::string value = settings[key].text(key);
    for (char& letter : value) letter = static_cast<char>(std::tolower(uint8_t(letter)));
    if (std::ranges::count(choices, value) > 0) return value;
    refuse_setting(settings, key, fmt::format("tinyfuse reads {}", fmt::join(choices, ", ")));
  }
  return choices.front();
}

const Json::Object& schemes_at(const Json& settings, const char* key) {
  const Json::Object& schemes = settings.object_at(key);
  if (schemes.size() > kMostSchemes) fail("{} is over the limit of {} entries.", key, kMostSchemes);
  return schemes;
}

bool flag_at(const Json& settings, const char* key, bool otherwise) {
  return settings[key].is_null() ? otherwise : settings[key].flag(key);
}

int bits_at(const Json& settings, const char* key, int otherwise) {
  if (settings[key].is_null()) return otherwise;
  const double bits = settings[key].number().value_or(0);
  if (bits != 4 && bits != 8) refuse_setting(settings, key, "tinyfuse reads 4 and 8 bits");
  return bits == 4 ? 4 : 8;
}

int64_t group_at(const Json& settings, int64_t otherwise) {
  if (settings["group_size"].is_null()) return otherwise;
  const int64_t group = settings["group_size"].integer("group_size");
  if (group < 1 && group != -1) fail("group_size must be positive or -1, not {}.", group);
  return group == -1 ? Scheme::kAll : group;
}

Scheme with_blocks(Scheme scheme, const Json& settings, const char* key) {
  const Json::List& sizes = settings.list_at(key);
  if (sizes.size() != 2 || sizes[0].integer(key) < 1 || sizes[1].integer(key) < 1)
    fail("{} must be two positive sizes.", key);
  scheme.block_rows = sizes[0].integer(key);
  scheme.group = sizes[1].integer(key);
  return scheme;
}

Scheme gptq_scheme(const Json& settings, Scheme scheme) {
  refuse_if_set(settings, {"rotation"}, "tinyfuse does not rotate activations");
  refuse_if_set(settings, {"adapter"}, "give a LoRA as an adapter of its own");
  choice_at(settings, {"pack_dtype"}, {"int32"});
  scheme.bits = bits_at(settings, "bits", scheme.bits);
  scheme.group = group_at(settings, scheme.group);
  scheme.needs_order = flag_at(settings, "desc_act", scheme.needs_order);
  return scheme;
}

// GPTQModel writes AWQ's configs too, so both may override their scheme for some modules.
std::vector<Scheme> gptq_schemes(const Json& settings) {
  const Scheme usual = gptq_scheme(settings, {.bits = 4, .group = 128, .needs_zeros = true});
  std::vector<Scheme> schemes = {usual};
  if (settings["dynamic"].is_null()) return schemes;
  for (const Json::Member& each : schemes_at(settings, "dynamic")) {
    if (each.key.starts_with("-:")) continue;  // those modules are not quantized
    with_error_context("dynamic: " + in_quotes(each.key),
                       [&] { schemes.push_back(gptq_scheme(each.value, usual)); });
  }
  return schemes;
}

QuantizationConfig gptq_config(const Json& settings) {
  refuse_if_set(settings, {"is_marlin_format"}, "tinyfuse reads gptq, gptq_v2");
  const std::string format =
      choice_at(settings, {"checkpoint_format", "format"}, {"gptq", "gptq_v2"});
  return {QuantizationMethod::gptq, gptq_schemes(settings), format == "gptq"};
}

QuantizationConfig awq_config(const Json& settings) {
  choice_at(settings, {"version", "format", "checkpoint_format"}, {"gemm"});
  if (to_line(settings["backend"]) == in_quotes("llm-awq"))
    refuse_setting(settings, "backend", "tinyfuse reads AutoAWQ's gemm layout");
  if (!flag_at(settings, "zero_point", true))
    refuse_setting(settings, "zero_point", "the gemm layout has zero points");
  QuantizationConfig config{QuantizationMethod::awq, gptq_schemes(settings)};
  for (Scheme& scheme : config.schemes) {
    if (scheme.bits != 4) fail("bits = {} is not supported: AWQ's layout has 4.", scheme.bits);
    scheme.needs_order = false;
  }
  return config;
}

Scheme compressed_scheme(const Json& weights) {
  Scheme scheme{.bits = bits_at(weights, "num_bits", 8),
                .needs_zeros = !flag_at(weights, "symmetric", true)};
  if (choice_at(weights, {"type"}, {"int", "float"}) == "float" && scheme.bits != 8)
    refuse_setting(weights, "num_bits", "tinyfuse reads fp8, but not fp4");
  refuse_if_set(weights, {"dynamic"}, "tinyfuse needs the scales in the checkpoint");
  const std::string order = to_line(weights["actorder"]);
  scheme.needs_order = order == "true" || order == R"("group")" || order == R"("dynamic")";
  const std::string strategy =
      weights["strategy"].is_null() && !weights["group_size"].is_null()
          ? "group"
          : choice_at(weights, {"strategy"}, {"tensor", "channel", "group", "block"});
  if (strategy == "block") return with_blocks(scheme, weights, "block_structure");
  if (strategy == "tensor") scheme.block_rows = Scheme::kAll;
  if (strategy == "group") scheme.group = group_at(weights, Scheme::kAll);
  return scheme;
}

QuantizationConfig compressed_config(const Json& settings) {
  refuse_if_set(settings, {"transform_config"}, "tinyfuse applies no transform, such as Hadamard");
  with_error_context("sparsity_config",
                     [&] { choice_at(settings["sparsity_config"], {"format"}, {"dense"}); });
  QuantizationConfig config{QuantizationMethod::compressed_tensors};
  if (settings["config_groups"].is_null()) return config;
  for (const Json::Member& group : schemes_at(settings, "config_groups")) {
    with_error_context(in_quotes(group.key), [&] {
      group.value.object("it");
      if (group.value["weights"].is_null()) return;  // it is for activations alone
      choice_at(group.value["format"].is_null() ? settings : group.value, {"format"},
                {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                 "mixed-precision"});
      config.schemes.push_back(compressed_scheme(group.value["weights"]));
    });
  }
  return config;
}

QuantizationConfig fp8_config(const Json& settings) {
  choice_at(settings, {"fmt"}, {"e4m3"});
  refuse_if_set(settings, {"weight_scale_semantics"}, "tinyfuse multiplies codes by their scales");
  QuantizationConfig config{QuantizationMethod::fp8, {{}, {.block_rows = Scheme::kAll}}};
  if (!settings["weight_block_size"].is_null())
    config.schemes.push_back(with_blocks({}, settings, "weight_block_size"));
  return config;
}

}  // namespace

QuantizationConfig read_quantization_config(const Json& settings) {
  if (!is_set(settings)) return {};
  return with_error_context("quantization_config", [&] {
    settings.object("it");
    refuse_if_set(settings, {"load_in_4bit", "load_in_8bit"}, "tinyfuse lacks bitsandbytes");
    if (settings["quant_method"].is_null()) fail("it has no quant_method.");
    const std::string method =
        choice_at(settings, {"quant_method"}, {"gptq", "awq", "compressed-tensors", "fp8"});
    if (method == "gptq") return gptq_config(settings);
    if (method == "awq") return awq_config(settings);
    return method == "fp8" ? fp8_config(settings) : compressed_config(settings);
  });
}

}  // namespace tinyfuse
