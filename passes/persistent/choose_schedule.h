// Predicts whether a decode step is faster as separate launches or as a persistent kernel.
#pragma once

#include <vector>

#include "ir/plan/kernel.h"
#include "ir/plan/plan.h"

namespace tinyfuse {

// A step at its typical sizes. `kernels` has one for each of the program's launches.
double predict_microseconds(const Program& program, const std::vector<Kernel>& kernels,
                            const CardCosts& costs);

}  // namespace tinyfuse
