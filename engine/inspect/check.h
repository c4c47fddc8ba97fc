// Compares a model's kernels, on the user's own GPU, with the CPU evaluator.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "engine/load/source.h"

namespace tinyfuse {

// One comparison that passed.
struct Agreement {
  std::string program;  // with its sizes
  std::string subject;
  std::string measure;
  double error = 0;
  double bound = 0;
};

// Runs each program a launch at a time, and then as it really runs. With `input` or `dims` it
// checks the programs that handle those sizes; otherwise all, on seeded inputs. Throws an Error
// that names the first kernel or output to differ.
void check_model(const Source& source, const Options& options, const std::optional<Path>& input,
                 const Bindings& dims, const std::function<void(const Agreement&)>& report);

}  // namespace tinyfuse
