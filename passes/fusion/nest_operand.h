// Finds axes whose strides nest for a batch of strided matrices, as a tensor map needs them.
#pragma once

#include <optional>

#include "passes/fusion/strided.h"

namespace tinyfuse {

// A matrix starts at offset + inner.position * inner.stride + outer.position * outer.stride. The
// inner axis counts matrices that lie side by side in the same rows, as heads and the parts of
// split-K do, and the outer axis those that follow one another. So the axes run column, inner, row,
// outer, and each one's stride is a multiple of the last's that spans all of it.
struct Nesting {
  struct Axis {
    Size stride;
    Size position;  // of variable::kMatrix
  };
  Size offset;
  Axis inner;
  Axis outer;
  Size column;  // in place of an inner axis, where a matrix starts in its row
};

// In elements. Gives nothing for matrices that overlap, run backwards or are unevenly spaced. A
// reader that `may_shift` also takes matrices of whole tiles that lie anywhere in their rows.
std::optional<Nesting> nest(const Strided& matrices, const Size& rows, const Size& columns,
                            bool may_shift);

}  // namespace tinyfuse
