// Moves reductions into tiled matmuls: one over parts of a row into the matmul whose tiles hold
// those parts, and one over the parts' results into the matmul whose epilogue reads it.
#pragma once

#include "passes/fusion/fuse.h"

namespace tinyfuse {

// The columns of a part. Every tiled template can reduce these, and more would spill registers.
inline constexpr int kPartColumns = 64;
// The most parts in a row that a quad (four adjacent lanes) reduces before computing its tile.
inline constexpr int kMostParts = 128;

// The element of a rows group's domain at a column of a row, in the template's variables.
Index point_in_row(const Group& rows);
// The same at a column of a part of a row.
Index point_in_part(const Group& rows);
// The element of the matmul's result there. It is past the edge where the last part is ragged.
Index sum_in_part(const Group& rows, const Node& matmul);

// Sets `epilogue`, or `prologue` and `kept`, on each matmul that can take such a reduction.
void reduce_in_tiles(const TemplateChoices& choices, Fusion& fusion);

}  // namespace tinyfuse
