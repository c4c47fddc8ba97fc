// Takes cheap work out of its group again, where storing it would move more bytes than redoing it.
#pragma once

#include "passes/fusion/fuse.h"

namespace tinyfuse {

// `latest` has, for each node, the last group that it is in or needs.
void leave_to_readers(const TemplateChoices& choices, const std::vector<int>& latest,
                      Fusion& fusion);

}  // namespace tinyfuse
