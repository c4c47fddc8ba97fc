// Caps on a process's memory and CPU time, for tests of input that must not use them up.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <string>

#include "support/io/files.h"

namespace tinyfuse::testing {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kIsSanitized = true;
#elif defined(__has_feature)
inline constexpr bool kIsSanitized =
    __has_feature(address_sanitizer) || __has_feature(thread_sanitizer);
#else
inline constexpr bool kIsSanitized = false;
#endif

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
