// Continues one prompt, with a model that is loaded for just that.
#pragma once

#include <string>

#include "engine/load/source.h"
#include "tinyfuse/types.h"

namespace tinyfuse {

// The callback's first piece is empty, and means that the model has loaded and accepts the prompt.
Completion generate_text(const Source& source, const Options& options, const std::string& prompt,
                         const GenerateOptions& generating, const PieceCallback& on_piece);

}  // namespace tinyfuse
