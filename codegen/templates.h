// Gives the templates of codegen/kernels/, cut down to what some generated code uses.
#pragma once

#include <string>
#include <vector>

#include "ir/plan/plan.h"

namespace tinyfuse {

// Puts before each kernel the templates that it is the first to need, each after those that it
// includes. Of a template, only the declarations that some kernel leads to are kept. A template
// that is named among the kernels comes no later than there.
std::vector<Listing> with_templates(const std::vector<Listing>& kernels);

// The lines that would include those templates, with codegen/kernels on the include path.
std::string includes_for(const std::vector<Listing>& kernels);

}  // namespace tinyfuse
