// Writes a model as a CUDA project of its own. docs/library.md describes it.
#pragma once

#include "engine/load/source.h"
#include "export/project.h"

namespace tinyfuse {

// The folder must be new or empty. It needs neither a GPU nor NVRTC. Gives the plan that it wrote.
Plan export_to_folder(const Source& source, const Options& options, const Path& folder,
                      const std::string& name);

}  // namespace tinyfuse
