// Declares a text file that the build embeds (see tinyfuse_embed in cmake/helpers.cmake).
#pragma once

#include <span>
#include <string_view>

namespace tinyfuse {

struct EmbeddedFile {
  std::string_view name;
  std::string_view text;
};

}  // namespace tinyfuse
