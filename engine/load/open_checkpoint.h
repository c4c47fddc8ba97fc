// Finds and opens the checkpoint that holds a model's weights.
#pragma once

#include "engine/load/source.h"
#include "runtime/weights/checkpoint.h"

namespace tinyfuse {

// Downloads the weights if need be, and checks that the checkpoint holds those of the graph and no
// others. Copies of a source get the same open files, whatever lies at their paths by then.
std::shared_ptr<const Checkpoint> open_checkpoint(const Source& source);

// The tensor for one of the graph's weight nodes.
const StoredTensor& stored_weight(const Source& source, const Checkpoint& checkpoint,
                                  const Node& node);

// Where the weights lie on this machine, if they are at hand. It downloads nothing.
Path local_weights(const Source& source);

// Judges by the graph, the config or the local weights. It downloads nothing.
bool has_bf16_weights(const Source& source);

}  // namespace tinyfuse
