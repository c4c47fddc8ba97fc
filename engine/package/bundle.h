// Handles what a bundle adds to a plan: its weights as the kernels read them, and its tokenizer.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>

#include "engine/load/manifest.h"
#include "ir/plan/plan_json.h"
#include "runtime/loaded_plan.h"

namespace tinyfuse {

// Gives a plan's weight buffers from the source's bundle, or else from its checkpoint. Opening it
// checks the files. Unless `is_rebuilt`, a bundle is given only the plan that it holds.
using PreparedWeights = std::function<WeightSource(const Plan&)>;
PreparedWeights open_prepared_weights(const Source& source, bool is_rebuilt = true);

// Lays the weights of some plans side by side for weights_in_file. Equal ones are kept once.
class WeightPacker {
 public:
  WeightOffsets add(const Plan& plan, const WeightSource& weights);
  std::string finish() { return std::exchange(bytes_, {}); }

 private:
  std::string bytes_;
  std::map<std::string, size_t> offset_of_hash_;
};

// The tokenizer's files, its chat template and the generation config. It notes a language model
// with no tokenizer.
Files text_files_of(const Source& source, const std::optional<Location>& tokenizer,
                    const Options& options);

// The work that makes the outputs of `wanted` from those of `saved`, if it can be done. So a plan
// that was rebuilt can take a bundle's weights, and work out any more, such as sums of their
// columns.
std::optional<Graph> work_from_stored(const Graph& saved, const Graph& wanted);

}  // namespace tinyfuse
