// Reads the options that the programs here share.
#include "bench/arguments.h"

#include <algorithm>
#include <charconv>
#include <iostream>

#include "ir/plan/select_program.h"
#include "passes/compile.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

// Says whether the option and its value are known.
bool apply(Options& options, const std::string& name, const std::string& value) {
  if (name == "--device") {
    options.device = value == "cpu" ? DeviceKind::cpu : DeviceKind::cuda;
    return value == "cpu" || value == "cuda";
  }
  if (name == "--weights") return !(options.weights = value).empty();
  if (name == "--dtype") return (options.dtype = find_dtype(value)).has_value();
  if (name == "--tier") return (options.tier = find_tier(value)).has_value();
  if (name == "--quantize")
    return (options.quantize = find_code(value)).value_or(Code::int4) != Code::int4;
  if (name == "--cache-dtype") return options.has_fp8_cache = value == "fp8";
  if (name == "--schedule") return (options.schedule = find_schedule(value)).has_value();
  if (name == "--tile") {
    add_tile_setting(options.tiles, value);
    return true;
  }
  if (name == "--max-context") {
    options.max_context = whole_number(value, 1);
    return true;
  }
  if (name == "--disable") {
    const std::vector<std::string> passes = optional_passes();
    options.disabled.insert(value);
    return std::find(passes.begin(), passes.end(), value) != passes.end();
  }
  const size_t equals = value.find('=');
  if (name != "--set" || equals == std::string::npos) return false;
  options.settings[value.substr(0, equals)] = value.substr(equals + 1);
  return true;
}

}  // namespace

Options take_options(std::vector<std::string>& arguments) {
  Options options{.note = [](const std::string& note) { std::cerr << "note: " << note << '\n'; }};
  std::vector<std::string> rest;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& word = arguments[i];
    if (!word.starts_with("--")) {
      rest.push_back(word);
      continue;
    }
    const std::string value = ++i < arguments.size() ? arguments[i] : "";
    if (!apply(options, word, value)) fail("\"{} {}\" is not an option here", word, value);
  }
  arguments = std::move(rest);
  return options;
}

int64_t whole_number(const std::string& text, int64_t least) {
  int64_t number = 0;
  const char* end = text.data() + text.size();
  const std::from_chars_result parsed = std::from_chars(text.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end || number < least)
    fail("\"{}\" is not a whole number from {} on", text, least);
  return number;
}

int run_program(int argc, char** argv, void (*run)(std::vector<std::string>)) try {
  run({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}

}  // namespace tinyfuse
