// `explain`: the launches that one call makes, and what each is predicted to cost.
#pragma once

#include <string>

#include "ir/select_program.h"

namespace tinyfuse {

// The call to explain. `dims` sets sizes over a program's typical ones. For a language model with
// a cache it is a decode step when tokens is 1, and otherwise a prefill; the batch defaults to 1
// and tokens to the capacity.
Selection select_to_explain(const Plan& plan, const Bindings& dims);

// Launches with no blocks are left out. The table gives equal launches one row.
std::string explain_as_text(const Plan& plan, const Selection& selection);
std::string explain_as_json(const Plan& plan, const Selection& selection);

}  // namespace tinyfuse
