// Writes a plan folder, and reads its programs and kernels.
#pragma once

#include "engine/load/manifest.h"
#include "engine/tune/tune.h"
#include "runtime/loaded_plan.h"

namespace tinyfuse {

struct PlanRequest {
  std::vector<std::string> architectures;  // if none, all of a plan's own, or else the default
  bool tunes = false;                      // for the one that the GPU runs
  bool bundles = false;                    // a bundle stays one without it
};

struct WrittenPlan {
  std::vector<Plan> plans;  // one for each architecture
  std::vector<TunedKernel> tuned;
  bool is_bundle = false;
};

// Compiles every kernel and writes the folder whole. It replaces an empty folder or an earlier
// plan, and refuses anything else.
WrittenPlan compile_to_folder(const Source& source, const Options& options, const Path& folder,
                              const PlanRequest& request);

// These run no pass and no NVRTC. A file that does not match its checksum is an Error.
// read_plan passes the plan's notes on, and gives nothing if this version cannot run it as it is.
std::optional<Plan> read_plan(const Source& source, const Options& options);
bool holds_kernels_of(const Manifest& manifest, const Plan& plan);  // by their source
CubinSource saved_cubins(const Manifest& manifest);

}  // namespace tinyfuse
