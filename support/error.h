// Raises errors. An Error is the user's to mend; an InternalError is a fault in tinyfuse.
#pragma once

#include <stdexcept>
#include <string>

#include "support/format.h"
#include "tinyfuse/error.h"

namespace tinyfuse {

class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// A message names an option as [[max_context]] or [[device=cpu]], and the interface in use spells
// it: as a flag, a keyword argument or, by default, a C++ field. The result is a format string.
using OptionSpeller = std::string (*)(const std::string& name, const std::string& value);
void set_option_speller(OptionSpeller next);
std::string as_flag(const std::string& name, const std::string& value);
std::string as_commands_flag(const std::string& name, const std::string& value);  // says whose
std::string spell_options(std::string_view pattern);

// As fmt::format, with the options in `format` spelled. Those in the arguments stay text.
template <class... Args>
std::string phrase(fmt::format_string<Args...> format, Args&&... args) {
  const fmt::string_view pattern = format;
  return fmt::vformat(spell_options({pattern.data(), pattern.size()}),
                      fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(phrase(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void internal_error(fmt::format_string<Args...> format, Args&&... args) {
  throw InternalError(fmt::format(format, std::forward<Args>(args)...));
}

// Runs `work`, and puts `place` in front of the message of any Error that it throws.
template <class Work>
auto with_error_context(const std::string& place, Work&& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with(place + ": ")) throw;
    throw Error(place + ": " + error.what());
  }
}

}  // namespace tinyfuse
