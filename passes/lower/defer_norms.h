// Fuses a norm into the tiled matmuls on both sides of it, so that it makes no pass over memory.
#pragma once

#include "ir/plan/plan.h"
#include "passes/lower/tiles.h"

namespace tinyfuse {

// Rewrites the norms that `tiles` asks for, which rounds their inputs to 16 bits. With `may_round`,
// also those that the cost model finds faster. `typical` binds every symbol.
Graph defer_norms(const Graph& graph, const Target& target, const Bindings& typical,
                  TileChooser& tiles, bool may_round);

// Gives the plan's weight graph the sums of weights' columns that its programs have come to read.
void add_column_sums(Plan& plan);

}  // namespace tinyfuse
