// Chooses how much of its cheap pointwise work a large kernel stores, by the bytes that then move.
#pragma once

#include "passes/fusion/fuse.h"

namespace tinyfuse {

void cut_for_least_traffic(const TemplateChoices& choices, Fusion& fusion);

}  // namespace tinyfuse
