// Keeps each thread's innermost InterruptionScope.
#include "support/interruption.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace tinyfuse {
namespace {

thread_local const std::function<bool()>* innermost = nullptr;

}  // namespace

InterruptionScope::InterruptionScope(std::function<bool()> goes_on)
    : goes_on_(std::move(goes_on)), outer_(std::exchange(innermost, &goes_on_)) {}

InterruptionScope::~InterruptionScope() { innermost = outer_; }

void check_interruption() {
  if (innermost != nullptr && !(*innermost)()) throw Interrupted();
}

void sleep_interruptibly(std::chrono::milliseconds time) {
  constexpr std::chrono::milliseconds kStep(100);
  for (; time.count() > 0; time -= kStep) {
    std::this_thread::sleep_for(std::min(time, kStep));
    check_interruption();
  }
}

}  // namespace tinyfuse
