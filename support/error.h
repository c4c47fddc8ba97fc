// Raising errors. An Error is the user's to mend; an InternalError is a fault in tinyfuse.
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

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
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
