// Spells the options that a message names.
#include "support/error.h"

#include <algorithm>
#include <array>
#include <atomic>

namespace tinyfuse {
namespace {

// The library has only some of the options. A plan that the command compiles can have the others.
std::string as_field(const std::string& name, const std::string& value) {
  constexpr std::array<std::string_view, 10> kFields = {
      "device",    "weights",     "tokenizer",    "revision", "dtype",
      "max_batch", "max_context", "cache_memory", "adapter",  "cache_dtype"};
  if (name == "truncate") return "truncate_" + value;
  if (std::ranges::count(kFields, name) == 0) return as_commands_flag(name, value);
  return value.empty() ? "`" + name + "`" : name + " = " + value;
}

std::atomic<OptionSpeller> speller = as_field;

}  // namespace

std::string as_flag(const std::string& name, const std::string& value) {
  std::string flag = name == "output" ? "-o" : "--" + name;
  std::ranges::replace(flag, '_', '-');
  return value.empty() ? flag : flag + " " + value;
}

std::string as_commands_flag(const std::string& name, const std::string& value) {
  return "the tinyfuse command's " + as_flag(name, value);
}

void set_option_speller(OptionSpeller next) { speller = next; }

std::string spell_options(std::string_view pattern) {
  std::string spelled;
  for (size_t at = pattern.find("[["); at != std::string_view::npos; at = pattern.find("[[")) {
    const std::string_view option = pattern.substr(at + 2, pattern.find("]]", at) - at - 2);
    const std::string name(option.substr(0, option.find('=')));
    const std::string value(option.substr(std::min(name.size() + 1, option.size())));
    spelled.append(pattern.substr(0, at)).append(speller.load()(name, value));
    pattern.remove_prefix(at + option.size() + 4);
  }
  return spelled.append(pattern);
}

}  // namespace tinyfuse
