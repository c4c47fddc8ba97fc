// Measures how far a tensor is from the one that it should equal.
#pragma once

#include <string>

#include "ir/tensor.h"

namespace tinyfuse {

struct Difference {
  double error = 0;
  std::string description;  // names the worst element
};

// The relative L2 error over the finite values, or the absolute one where all that are expected are
// zero. It is infinite for another shape, for a NaN or an infinity that the other tensor does not
// share, and for integers or bools that differ. Float types may be mixed.
Difference compare(const Tensor& actual, const Tensor& expected);

}  // namespace tinyfuse
