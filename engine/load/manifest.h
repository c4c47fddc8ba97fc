// Describes a plan folder's manifest.json: what the plan was made from, and each file's checksum.
#pragma once

#include <map>
#include <set>
#include <string>

#include "engine/load/source.h"
#include "runtime/cuda/driver.h"
#include "support/json.h"

namespace tinyfuse {

// docs/cli.md lists a plan folder's files.
namespace plan_file {
inline constexpr const char* kManifest = "manifest.json";
inline constexpr const char* kGraph = "graph.json";
inline constexpr const char* kConfig = "config.json";
inline constexpr const char* kWeights = "weights.bin";
// Each architecture has its own of these.
inline constexpr const char* kPlan = "plan.json";
inline constexpr const char* kOffsets = "weights.json";
}  // namespace plan_file

using Files = std::map<std::string, std::string>;  // their bytes, by path within a folder

bool is_plan_folder(const Path& path);

// The path of a file for manifest.options' architecture: in a subfolder, if the plan has several.
std::string target_file(const Manifest& manifest, std::string_view name);

// The checksum that a manifest records for itself.
std::string manifest_checksum(const Json& saved);

// Of origins.checkpoints, the first is where the tokenizer is.
std::string print_manifest(const Manifest& manifest, const Files& files);

// Its `options` are the first target's. A file that does not match its checksum is an Error.
Manifest read_manifest(const Path& folder);
std::string read_checked(const Manifest& manifest, const std::string& file);
void verify_checksum(const Manifest& manifest, const std::string& file,
                     const std::string& checksum);

// Every file and subfolder that a manifest accounts for, even if those are damaged.
std::set<std::string> entries_of_plan(const Path& folder);

// The index of the newest target that the GPU can run, else 0.
size_t best_target(const std::vector<CompileOptions>& targets, const Gpu& gpu);

// These throw an Error that lists the plan's architectures.
const CompileOptions& target_for(const Manifest& manifest, const std::string& arch);
void require_runs_on(const Manifest& manifest, const Gpu& gpu);

}  // namespace tinyfuse
