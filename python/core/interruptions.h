// Runs Python's signal handlers and callbacks from work that has released the GIL.
#pragma once

#include <chrono>

#include "python/core/bindings.h"
#include "support/interruption.h"

namespace tinyfuse::python {

// An exception, such as a KeyboardInterrupt, cancels the work and is raised afterwards.
class Interruptions {
 public:
  // Each says whether to go on.
  bool check() {
    constexpr auto kBetweenChecks = std::chrono::milliseconds(100);
    return Clock::now() - checked_ < kBetweenChecks ? !raised_ : call([] { return true; });
  }

  template <class Callback>
  bool call(Callback callback) {
    if (raised_) return false;
    const nb::gil_scoped_acquire held;
    checked_ = Clock::now();
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      return callback();
    } catch (nb::python_error& error) {
      raised_.emplace(std::move(error));
      return false;
    }
  }

  template <class Work>
  auto without_gil(Work work) {
    try {
      const nb::gil_scoped_release released;
      const InterruptionScope scope([this] { return check(); });
      if constexpr (std::is_void_v<decltype(work())>) {
        return work();
      } else if (auto result = work(); !raised_) {
        return result;
      }
    } catch (const Interrupted&) {
      if (!raised_) throw;
    }
    throw nb::python_error(std::move(*raised_));
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point checked_ = Clock::now();
  std::optional<nb::python_error> raised_;
};

// A function for Python that runs `work` without the GIL, and that Ctrl-C stops.
template <class Result, class... Arguments>
auto interruptible(Result (*work)(Arguments...)) {
  return [work](Arguments... arguments) {
    return Interruptions().without_gil([&] { return work(arguments...); });
  };
}

template <class Result, class Class, class... Arguments>
auto interruptible(Result (Class::*work)(Arguments...) const) {
  return [work](const Class& self, Arguments... arguments) {
    return Interruptions().without_gil([&] { return (self.*work)(arguments...); });
  };
}

}  // namespace tinyfuse::python
