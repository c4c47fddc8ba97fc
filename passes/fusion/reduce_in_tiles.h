// Moves reductions into tiled matmuls: one over parts of a row into the matmul whose tiles hold
// those parts, and one over the parts' results into the matmul whose epilogue reads it.
#pragma once

#include "passes/fusion/fuse.h"

namespace tinyfuse {

// The columns of a part that every tiled template can reduce. Tensor cores also take wider heads.
inline constexpr int kPartColumns = 64;
// The most parts in a row that a quad (four adjacent lanes) reduces before computing its tile.
inline constexpr int kMostParts = 128;

// The element of a rows group's domain at a column of a row, in the template's variables.
Index point_in_row(const Group& rows);
// The element of a matmul's result at a column of a part of a row. It is past the edge where the
// last part is ragged.
Index sum_in_part(const Node& matmul, const Size& part_columns);
// The same conditions at such an element, in terms of the part alone wherever its column is of no
// account.
std::vector<Size> by_part(std::vector<Size> guard, const Size& part_columns);

// Sets `epilogues`, or `prologue` and `kept`, on each matmul that can take such a reduction.
void reduce_in_tiles(const TemplateChoices& choices, Fusion& fusion);

}  // namespace tinyfuse
