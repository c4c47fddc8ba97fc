// Runs Python's signal handlers and callbacks from work that has released the GIL.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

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
      leave_if_exiting();
      return callback();
    } catch (nb::python_error& error) {
      raised_.emplace(std::move(error));
      return false;
    }
  }

  template <class Work>
  auto without_gil(Work work) {
    leave_if_exiting();
    const Working working;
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

  // For atexit. Python would later kill a daemon thread in the middle of our frames, which aborts
  // the process. So each gets SystemExit now, and a little time to leave.
  static void end_other_threads() {
    exiting_thread_ = std::this_thread::get_id();
    const nb::gil_scoped_release released;
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
    while (working_threads_ > 0 && Clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Working {
    Working() { ++working_threads_; }
    Working(const Working&) = delete;
    Working& operator=(const Working&) = delete;
    ~Working() { --working_threads_; }
  };

  static void leave_if_exiting() {
    if (!exiting_thread_ || exiting_thread_ == std::this_thread::get_id()) return;
    PyErr_SetNone(PyExc_SystemExit);
    throw nb::python_error();
  }

  static inline std::optional<std::thread::id> exiting_thread_;  // guarded by the GIL
  static inline std::atomic<int> working_threads_ = 0;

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

}  // namespace tinyfuse::python
