// Prints scheduled kernels as CUDA.
#pragma once

#include <string>
#include <vector>

#include "ir/kernel.h"
#include "ir/plan.h"

namespace tinyfuse {

// Sets the source of each of the plan's kernels: the templates that it needs, then its own code.
void print_kernels(Plan& plan, const std::vector<Kernel>& kernels);

// The whole plan as one file to read: a list of the launches, each template once, then the kernels.
std::string print_cuda(const Plan& plan, const std::vector<Kernel>& kernels);

}  // namespace tinyfuse
