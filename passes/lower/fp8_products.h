// Has tensor cores multiply in FP8, where a weight is stored so and meets many rows.
#pragma once

#include "ir/bind.h"
#include "ir/graph.h"

namespace tinyfuse {

Graph multiply_in_fp8(const Graph& graph, const Bindings& typical);

}  // namespace tinyfuse
