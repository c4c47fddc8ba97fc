// Checks a program one launch at a time, for `check`.
#pragma once

#include <memory>

#include "ir/eval/evaluate.h"
#include "ir/plan/select_program.h"
#include "runtime/loaded_plan.h"

namespace tinyfuse {

// The least precise float type in a graph, which sets how far its results may differ.
DType narrowest_float(const Graph& graph);

// The relative L2 error that one launch may have.
double launch_bound(DType narrowest);

// Compares what each launch writes with the evaluator's result from the GPU's own earlier results,
// so errors do not pile up. `graph` is the program's, and `weights` gives the plan's weight graph.
// States start with seeded values. Gives the largest error, or throws an Error that names the first
// kernel to exceed the bound.
double check_launches(const std::shared_ptr<LoadedPlan>& loaded, const Selection& selection,
                      const Graph& graph, const Tensors& inputs, const LeafSource& weights);

}  // namespace tinyfuse
