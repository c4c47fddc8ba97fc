// Refuses a checkpoint that holds more of a model than its graph computes.
#pragma once

#include <set>

#include "engine/load/source.h"
#include "runtime/weights/checkpoint.h"

namespace tinyfuse {

inline constexpr const char* kTiedHead = "tie_word_embeddings";

bool can_tie_head(const Source& source);  // so its config has that key

// Throws an Error that names the tensors which are neither `read` nor known to be harmless.
void refuse_unread_weights(const Source& source, const Checkpoint& checkpoint,
                           const std::set<const StoredTensor*>& read);

// The same for the weights that an adapter changes and the graph lacks.
void refuse_unread_adapter_weights(const Source& source, const Path& file, Names unread);

}  // namespace tinyfuse
