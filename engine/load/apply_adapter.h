// Applies a source's adapter to its graph and to its checkpoint.
#pragma once

#include "engine/load/source.h"
#include "runtime/weights/checkpoint.h"

namespace tinyfuse {

// An adapter that changes a tied head, or the embedding table, was trained with the two apart. Then
// this gives the graph a head of its own.
void untie_for_adapter(Source& source);

// Makes `checkpoint` give the adapted weights. Nothing is merged until one of them is loaded.
void apply_adapter(const Source& source, Checkpoint& checkpoint);

}  // namespace tinyfuse
