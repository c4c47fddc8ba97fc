// Keeps `fork` from happening in the middle of work that cannot survive it.
#pragma once

namespace tinyfuse {

// While one lives, a fork on any other thread waits. Threads may hold one each at the same time.
class ForkBarrier {
 public:
  ForkBarrier();
  ForkBarrier(const ForkBarrier&) = delete;
  ForkBarrier& operator=(const ForkBarrier&) = delete;
  ~ForkBarrier();
};

}  // namespace tinyfuse
