// Gathers what `explain` reports. It needs no weights, and a GPU only to measure.
#pragma once

#include "engine/load/build.h"
#include "report/explain.h"

namespace tinyfuse {

// A plan is rebuilt from its graph, since it keeps only what a launch needs.
Report explain(const Source& source, const Options& options, const CallChoice& call, bool measures);

}  // namespace tinyfuse
