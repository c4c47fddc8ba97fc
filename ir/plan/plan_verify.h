// Checks a plan that comes from a file for all that the host takes for granted.
#pragma once

#include "ir/plan/plan.h"

namespace tinyfuse {

// Throws an Error that names the first part to break the rules of ir/plan/plan.h. What the kernels
// do with their arguments is beyond it.
void verify(const Plan& plan);

void verify_weights(const Graph& work);  // that part of it

}  // namespace tinyfuse
