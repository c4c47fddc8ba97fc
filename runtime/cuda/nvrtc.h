// Finds NVRTC when it is first needed, and compiles kernels with it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/plan/plan.h"
#include "runtime/cuda/cuda_abi.h"
#include "support/io/files.h"

namespace tinyfuse {

struct Nvrtc : cuda::NvrtcFunctions {
  Path path;
  int major = 0;
  int minor = 0;
  std::vector<int> capabilities;  // that it compiles for
};

// Adds a folder to search before the loader's path and any toolkit. Call it before NVRTC is used.
void add_nvrtc_folder(const Path& folder);

// Throws an Error that says where it looked if there is none.
const Nvrtc& nvrtc();

// Throws an Error that names the library if it does not know the target.
std::vector<std::string> nvrtc_flags(const Target& target);

struct Cubin {
  std::string bytes;
  std::string log;
};

// What a log says of its kernel, if the assembler wrote in it.
std::optional<KernelUsage> usage_in(const std::string& log);

// Neither is cached. Source that does not compile is an InternalError with NVRTC's log.
Cubin compile_to_cubin(const KernelCode& kernel, const Target& target);
std::string compile_to_ptx(const KernelCode& kernel, const Target& target);

}  // namespace tinyfuse
