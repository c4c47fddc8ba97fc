// Keeps cubins on disk, so that a kernel is compiled once on a machine.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/plan/plan.h"
#include "support/io/files.h"

namespace tinyfuse {

// TINYFUSE_CACHE, else under XDG_CACHE_HOME, else under ~/.cache. None if there is no home.
std::optional<Path> kernel_cache_folder();

// An entry that is decided by `key`, the target and the compiler. `kind` ends the file's name.
std::optional<std::string> read_cached(const Target& target, const std::string& key,
                                       std::string_view kind);
void write_cached(const Target& target, const std::string& key, std::string_view kind,
                  const std::string& bytes);

// The cubins of the plan's kernels at these indices. Those that the cache lacks, or holds damaged,
// are compiled in parallel. A cache that cannot be written costs only time.
std::vector<std::string> build_cubins(const Plan& plan, const std::vector<int>& kernels);

// Each kernel's registers and spills, where NVRTC reports them. They are cached in the same way.
std::vector<std::optional<KernelUsage>> find_usage(const Plan& plan,
                                                   const std::vector<int>& kernels);

}  // namespace tinyfuse
