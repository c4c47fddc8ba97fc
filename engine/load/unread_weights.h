// Refuses a checkpoint that holds more of a model than its graph computes.
#pragma once

#include <set>

#include "engine/load/source.h"
#include "runtime/weights/checkpoint.h"

namespace tinyfuse {

// Throws an Error that names the tensors which are neither `read` nor known to be harmless.
void refuse_unread_weights(const Source& source, const Checkpoint& checkpoint,
                           const std::set<const StoredTensor*>& read);

}  // namespace tinyfuse
