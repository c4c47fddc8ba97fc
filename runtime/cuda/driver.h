// Opens the CUDA driver when it is first needed, and lists its GPUs.
#pragma once

#include <string>
#include <string_view>

#include "ir/plan/target.h"
#include "runtime/cuda/cuda_abi.h"
#include "support/io/files.h"

namespace tinyfuse {

struct Driver : cuda::DriverFunctions {
  Path path;
  int release = 0;  // the newest CUDA that it supports: 12.3 is 12030

  std::string cuda_version() const;  // the same, such as "12.3"
};

// Throws an Error if there is no driver, or it does not start.
const Driver& driver();

// Throws an Error, "cannot ACTION: the driver's words", unless the call succeeded.
void check_cuda(cuda::Status status, std::string_view action);

struct Gpu {
  int ordinal = 0;
  std::string name;
  int capability = 0;  // sm_90 is 90
  int multiprocessors = 0;
  size_t memory_bytes = 0;
};

int count_gpus();
Gpu find_gpu(int ordinal);  // cheap: it creates no context

// The fastest that its multiprocessors and its memory run.
struct GpuRates {
  double megahertz = 0;
  double bytes_per_microsecond = 0;
};
GpuRates find_rates(const Gpu& gpu);

// Whether cubins for the target load on the GPU.
bool runs_on(const Target& target, const Gpu& gpu);

}  // namespace tinyfuse
