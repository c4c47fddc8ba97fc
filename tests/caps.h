// Caps on a process's memory and CPU time, for tests of input that must not use them up.
#pragma once

#include <dlfcn.h>
#include <sys/resource.h>
#include <unistd.h>

#include <string>

#include "support/io/files.h"

namespace tinyfuse::testing {

// Asked of the process, since a test may be compiled without the sanitizer that the product has.
inline const bool kIsSanitized = dlsym(RTLD_DEFAULT, "__sanitizer_print_stack_trace") != nullptr;

inline rlim_t mapped_mebibytes() {
  return std::stoull(read_file("/proc/self/statm")) * sysconf(_SC_PAGESIZE) >> 20;
}

// Does nothing under a sanitizer, which maps terabytes and is many times slower.
inline void cap_process(pid_t process, rlim_t mebibytes, rlim_t seconds) {
  if (kIsSanitized) return;
  const rlimit memory{mebibytes << 20, mebibytes << 20};
  const rlimit time{seconds, seconds};
  prlimit(process, RLIMIT_AS, &memory, nullptr);
  prlimit(process, RLIMIT_CPU, &time, nullptr);
}

}  // namespace tinyfuse::testing
