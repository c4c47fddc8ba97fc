// Keeps a command's output from replacing what the command reads.
#pragma once

#include "engine/load/source.h"

namespace tinyfuse {

// Throws an Error that calls `output` `what`, if it is the same file as `input`.
void refuse_to_replace(const Path& input, const Path& output, std::string_view what);

// The same for the model's graph, weights, config and tokenizer, and each file of its plan.
void refuse_to_replace(const Source& source, const Path& output);

}  // namespace tinyfuse
