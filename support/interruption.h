// Lets a caller stop long work on its own thread, as Python does for Ctrl-C.
#pragma once

#include <chrono>
#include <functional>

namespace tinyfuse {

// It is no Error, so that nothing takes it for a fault of one prompt or file.
struct Interrupted {};

// While it lives, check_interruption on this thread asks `goes_on`, which must be quick.
class InterruptionScope {
 public:
  explicit InterruptionScope(std::function<bool()> goes_on);
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;
  ~InterruptionScope();

 private:
  std::function<bool()> goes_on_;
  const std::function<bool()>* outer_;
};

// Long work calls this wherever it can safely stop. Throws Interrupted if the caller wants that.
void check_interruption();

void sleep_interruptibly(std::chrono::milliseconds time);

}  // namespace tinyfuse
