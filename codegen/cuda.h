// Prints scheduled kernels as CUDA.
#pragma once

#include <string>
#include <vector>

#include "ir/plan/kernel.h"
#include "ir/plan/plan.h"

namespace tinyfuse {

// Sets the source of each of the plan's kernels: the templates that it needs, then its own code.
void print_kernels(Plan& plan, const std::vector<Kernel>& kernels);

// The kernels of the programs at these indices, in the order that they are first launched. Each
// follows the templates that it is the first to need.
std::vector<Listing> list_cuda(const Plan& plan, const std::vector<Kernel>& kernels,
                               const std::vector<int>& programs);

// The same as one file to read, under a header that lists the launches. With `only_generated`
// the templates are included, and not copied.
std::string print_cuda(const Plan& plan, const std::vector<Kernel>& kernels,
                       const std::vector<int>& programs, bool only_generated = false);

}  // namespace tinyfuse
