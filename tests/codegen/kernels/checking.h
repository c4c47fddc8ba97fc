// `check` on a language model: it compares every launch and stage with the evaluator, and then
// whole runs with the graph as it was written.
#pragma once

#include <set>
#include <string>

#include "engine/inspect/inspect.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {

// `path` starts from the project's root. Gives the programs that were checked.
inline std::set<std::string> check(const std::string& path, Options options,
                                   const Bindings& dims = {}) {
  require_gpu();
  options.weights = "random";
  std::set<std::string> programs;
  check_model(resolve_source(Path(TINYFUSE_SOURCE_DIR) / path, options), options, std::nullopt,
              dims, [&](const Agreement& agreement) {
                CHECK(agreement.error <= agreement.bound);
                programs.insert(agreement.program.substr(0, agreement.program.find(" batch=")));
              });
  return programs;
}

}  // namespace tinyfuse::testing
