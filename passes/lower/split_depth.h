// Declares the split-K pass, which gives a matmul of few tiles more blocks.
#pragma once

#include "ir/bind.h"
#include "ir/plan/target.h"
#include "passes/lower/tiles.h"

namespace tinyfuse {

// Makes such a matmul a batch of matmuls over parts of K, and a sum. `typical` binds all symbols.
Graph split_depth(const Graph& graph, const Target& target, const Bindings& typical,
                  TileChooser& tiles);

}  // namespace tinyfuse
