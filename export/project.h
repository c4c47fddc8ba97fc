// Prints the host's part of an exported CUDA project: its C interface, an example and the runtime.
#pragma once

#include <map>
#include <string>

#include "ir/plan/plan_json.h"

namespace tinyfuse {

// Throws an Error unless it can name a library and start a C identifier.
void check_library_name(const std::string& name);

// The files, by path within the project: all but kernels.cu and weights.bin, which holds `weights`.
// `outputs` are the graph's, in its order.
std::map<std::string, std::string> print_project(const Plan& plan,
                                                 const std::vector<Declared>& outputs,
                                                 const std::string& name,
                                                 const WeightOffsets& offsets,
                                                 std::string_view weights);

}  // namespace tinyfuse
