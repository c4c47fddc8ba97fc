// Caps a job whose cost no single number in its input bounds. Work is counted, not timed, so an
// input passes or fails alike on every machine. A step is roughly one small allocation.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "support/error.h"

namespace tinyfuse {

// While it lives, `count_work` on its thread throws an Error once the steps are used up. It
// allows no more than one that is already in force.
class WorkLimit {
 public:
  explicit WorkLimit(int64_t steps)
      : most_(current ? std::min(steps, current->most_) : steps),
        outer_(std::exchange(current, this)) {}
  WorkLimit(const WorkLimit&) = delete;
  WorkLimit& operator=(const WorkLimit&) = delete;
  ~WorkLimit() { current = outer_; }

  friend void count_work(int64_t steps);

 private:
  static inline thread_local WorkLimit* current = nullptr;

  int64_t most_;
  int64_t used_ = 0;
  WorkLimit* outer_;
};

inline void count_work(int64_t steps) {
  WorkLimit* limit = WorkLimit::current;
  if (limit == nullptr || (limit->used_ += steps) <= limit->most_) return;
  fail("reading takes more than the limit of {} steps. Look for a runaway repeat, call or size.",
       limit->most_);
}

}  // namespace tinyfuse
