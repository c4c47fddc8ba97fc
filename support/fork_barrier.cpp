// Holds a fork back until no thread has a barrier. A read-write lock would not do: readers could
// starve the fork, and the child could not unlock it.
#include "support/fork_barrier.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace tinyfuse {
namespace {

std::mutex gate;  // a fork holds it, so that no barrier begins
std::atomic<int> barriers = 0;

void before_fork() {
  gate.lock();
  while (barriers > 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

void after_fork() { gate.unlock(); }

// The handler that was added last runs first, so ours precedes those of the libraries that we link.
[[maybe_unused]] const int kAdded = pthread_atfork(before_fork, after_fork, after_fork);

}  // namespace

ForkBarrier::ForkBarrier() {
  const std::scoped_lock lock(gate);
  ++barriers;
}

ForkBarrier::~ForkBarrier() { --barriers; }

}  // namespace tinyfuse
