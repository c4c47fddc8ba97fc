// The exception that tinyfuse throws for bad input and for failures of its surroundings.
#pragma once

#include <stdexcept>

// Marks what the shared library exports.
#define TINYFUSE_API [[gnu::visibility("default")]]

namespace tinyfuse {

// The message names the place, the cause and, where there is one, the way out.
class TINYFUSE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tinyfuse
