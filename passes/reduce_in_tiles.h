// Moves a reduction over parts of a matmul's rows into that matmul, whose tiles hold whole parts.
#pragma once

#include "passes/fuse.h"

namespace tinyfuse {

// The columns of a part. Every tiled template can reduce these, and more would spill registers.
inline constexpr int kPartColumns = 64;

// The element of a rows group's domain at a column of a part of a row, in the template's variables.
Index point_in_part(const Group& rows);
// The element of the matmul's result there. It is past the edge where the last part is ragged.
Index sum_in_part(const Group& rows, const Node& matmul);

// Sets `epilogue` on each matmul whose result only such a reduction reads. It is never stored.
void reduce_in_tiles(const Layout& layout, Fusion& fusion);

}  // namespace tinyfuse
