// Prints a plan as the C++ that builds it again through export/plan_text.h.
#pragma once

#include <map>
#include <string>

#include "ir/plan.h"

namespace tinyfuse {

// Only what a launch needs is kept.
std::string print_plan(const Plan& plan, const std::map<std::string, size_t>& weight_offsets,
                       size_t weight_file_bytes);

// A C string literal of any bytes.
std::string string_literal(std::string_view text);

}  // namespace tinyfuse
