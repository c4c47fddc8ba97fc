// Prints a plan as the C++ that builds it again through export/plan_text.h.
#pragma once

#include <map>
#include <string>

#include "export/plan_text.h"

namespace tinyfuse {

// Only what a launch needs is kept.
std::string print_plan(const Plan& plan, const std::map<std::string, size_t>& weight_offsets,
                       const Fingerprint& weight_file);

// A C string literal. Throws an Error for text with a NUL in it.
std::string string_literal(std::string_view text);

}  // namespace tinyfuse
