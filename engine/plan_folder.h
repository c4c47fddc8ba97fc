// Writing and reading plan folders. docs/cli.md lists their files.
#pragma once

#include "engine/source.h"
#include "engine/tune.h"
#include "runtime/loaded_plan.h"

namespace tinyfuse {

bool is_plan_folder(const Path& path);

struct WrittenPlan {
  Plan plan;
  std::vector<TunedKernel> tuned;
};

// Compiles every kernel and writes the folder whole. It replaces an empty folder or an earlier
// plan, and refuses anything else.
WrittenPlan compile_to_folder(const Source& source, const Options& options, const Path& folder,
                              bool tunes = false);

// These run no pass and no NVRTC. A file that does not match its checksum is an Error.
Manifest read_manifest(const Path& folder);
Plan read_plan(const Manifest& manifest, const Options& options);   // passes its notes on
bool holds_kernels_of(const Manifest& manifest, const Plan& plan);  // by their source
CubinSource saved_cubins(const Manifest& manifest);

}  // namespace tinyfuse
