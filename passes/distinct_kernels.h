// Adds kernels to a list, each once.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "ir/plan/kernel.h"

namespace tinyfuse {

class DistinctKernels {
 public:
  explicit DistinctKernels(std::vector<Kernel>& list);

  // The kernel's place in the list, and whether it is new there.
  std::pair<int, bool> add(Kernel kernel);

 private:
  std::vector<Kernel>& list_;
  std::multimap<size_t, int> places_;  // by fingerprint
};

}  // namespace tinyfuse
