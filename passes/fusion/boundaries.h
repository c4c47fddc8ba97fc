// Says why fusion stopped where it did.
#pragma once

#include <string>

#include "passes/fusion/fuse.h"

namespace tinyfuse {

// A sentence on why a group's kernel is not part of the one that makes its input.
std::string explain_boundary(const TemplateChoices& choices, const Fusion& fusion, int group,
                             const FusionOptions& options);

}  // namespace tinyfuse
