// Converts a plan to and from plan.json. Kernel sources and Buffer::node are left out.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "ir/plan/plan.h"

namespace tinyfuse {

// Numbers all that a saved plan and its cubins expect of the runtime: the fields of plan.json and
// their meaning, the buffers of steps, the words of Sampling, and a persistent kernel's arguments.
// Raise it with any change to those, or when older kernels turn out to be wrong. Plans with another
// number are compiled again from their graph.
inline constexpr int64_t kPlanLayout = 6;

std::string plan_to_json(const Plan& plan);

// Gives nothing for another layout. Throws an Error if the text is damaged or has a newer format.
std::optional<Plan> plan_from_json(std::string_view text);

// Where each weight starts in a file of prepared weights.
using WeightOffsets = std::map<std::string, size_t>;
WeightOffsets offsets_from_json(std::string_view text);

// The work on weights of a saved plan, of any layout.
Graph weights_from_json(std::string_view text);

}  // namespace tinyfuse
