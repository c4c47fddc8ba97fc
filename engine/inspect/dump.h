// Prints a model at one stage of the compiler. It needs no weights and no GPU.
#pragma once

#include <string>
#include <vector>

#include "engine/load/build.h"

namespace tinyfuse {

struct TextFile {
  std::string name;
  std::string text;
  bool only_in_folder = false;  // it repeats a part of another
};

// lowered, fused, cuda and ptx; `passes`, for the IR after every pass; and each pass that prints.
std::vector<std::string> dump_stages();

// Dumps the program that handles `call`, or with nothing set there, all programs. With
// `only_generated`, the CUDA includes its templates and does not copy them.
std::vector<TextFile> dump(const Source& source, const Options& options, const std::string& stage,
                           const CallChoice& call = {}, bool only_generated = false);

}  // namespace tinyfuse
