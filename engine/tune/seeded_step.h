// Makes up the rows of a step, to time or to check a program with.
#pragma once

#include "ir/plan/select_program.h"
#include "ir/tensor.h"

namespace tinyfuse {

struct SeededRow {
  int64_t cached = 0;
  int64_t added = 1;
  int64_t scored = 0;
  Sampling sampling;
};

// Rows that suit such sizes, of which a decode step's hold `cached` tokens.
std::vector<SeededRow> even_rows(Role role, const Bindings& sizes, int64_t cached);

// The inputs for those rows, whose pages are dealt out from the end of the pool. `ids` are the new
// tokens, or else those are seeded. No token has been seen.
Tensors seeded_step(const Plan& plan, std::span<const SeededRow> rows, const Bindings& sizes,
                    const std::optional<Tensor>& ids = std::nullopt);

}  // namespace tinyfuse
