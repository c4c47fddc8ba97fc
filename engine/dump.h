// A model as text, at one stage of the compiler. It needs no weights and no GPU.
#pragma once

#include <string>
#include <vector>

#include "engine/source.h"

namespace tinyfuse {

enum class Stage { lowered, fused, cuda, ptx };

struct TextFile {
  std::string name;
  std::string text;
};

// One file, or for PTX one for each kernel.
std::vector<TextFile> dump(const Source& source, const Options& options, Stage stage);

}  // namespace tinyfuse
