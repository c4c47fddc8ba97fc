// Names the passes, as --help lists them and as --stage and --disable take them.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/plan/plan.h"

namespace tinyfuse {

struct PassInfo {
  std::string_view name;
  std::string_view summary;
  bool is_optional = false;
  bool prints = true;  // false for a part of the pass before it, which has no IR of its own
};

std::vector<PassInfo> pass_list();  // in the order that they run; compile.cpp has the table
std::vector<std::string> optional_passes();

// What a pass has worked on: one of these, or else the program of that name.
namespace subject {
inline constexpr const char* kGraph = "graph";  // that all programs come from
inline constexpr const char* kWeights = "weight graph";
// That the programs of a role come from. Decode's also gives the prefills that are not packed.
std::string graph_of(Role role);
}  // namespace subject

// Called after each pass that runs. `print` gives the IR, and lasts only as long as the call.
using PassObserver = std::function<void(std::string_view pass, const std::string& subject,
                                        const std::function<std::string()>& print)>;

}  // namespace tinyfuse
