// Makes up the inputs of a step or another call, to time or to check a program with.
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

// For a program of any role. `source` is the graph as it was read. A decode step's rows hold no
// tokens yet.
Tensors seeded_inputs(const Plan& plan, Role role, const Graph& source, const Bindings& sizes);

}  // namespace tinyfuse
