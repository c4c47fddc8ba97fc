// A plan as the text of plan.json, and back. Kernel sources and Buffer::node are left out.
#pragma once

#include <string>
#include <string_view>

#include "ir/plan.h"

namespace tinyfuse {

std::string plan_to_json(const Plan& plan);

// Throws an Error if the text is damaged or has a newer format.
Plan plan_from_json(std::string_view text);

}  // namespace tinyfuse
