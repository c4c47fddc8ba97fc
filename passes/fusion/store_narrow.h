// Ends an epilogue at a 16-bit value, where the work after it would only store more bytes.
#pragma once

#include "passes/fusion/fuse.h"

namespace tinyfuse {

void store_narrow_values(const TemplateChoices& choices, Fusion& fusion);

}  // namespace tinyfuse
