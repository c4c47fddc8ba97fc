// Lets the blocks of a few-row matmul or a few-query attention compute their own operands.
#pragma once

#include "passes/fusion/fuse.h"

namespace tinyfuse {

// Makes prologues of the rows groups that are cheaper to redo in each block than to wait for.
void take_prologues(const TemplateChoices& choices, Fusion& fusion);

}  // namespace tinyfuse
