// Runs jobs on threads that take them from a shared counter.
#include "support/parallel.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "support/interruption.h"

namespace tinyfuse {

void parallel_for(size_t count, const std::function<void(size_t)>& job, size_t threads) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&] {
    for (size_t i = next++; i < count && !failed; i = next++) {
      try {
        check_interruption();
        job(i);
      } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
      }
    }
  };
  {
    std::vector<std::jthread> others;
    if (threads == 0 && count > 1) threads = std::thread::hardware_concurrency();
    for (size_t i = 1; i < std::min(count, threads); ++i) others.emplace_back(work);
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tinyfuse
