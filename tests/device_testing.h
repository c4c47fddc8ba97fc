// For suites that tinyfuse_device_tests runs both on the simulator and on a real GPU.
#pragma once

#include "runtime/cuda/driver.h"
#include "tests/testing.h"

namespace tinyfuse::testing {

// The first GPU. If there is none, the whole program ends and is reported as skipped, unless
// TINYFUSE_DRIVER names a driver: a simulator that does not load is a failure.
inline Gpu require_gpu() {
  try {
    return find_gpu(0);
  } catch (const Error& error) {
    if (environment("TINYFUSE_DRIVER")) throw;
    skip_program(error.what());
  }
}

inline bool is_simulated(const Gpu& gpu) { return gpu.name.starts_with("Simulated"); }

}  // namespace tinyfuse::testing
