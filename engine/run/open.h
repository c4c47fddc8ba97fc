// Makes a model ready to run, on the device that the options choose.
#pragma once

#include <memory>
#include <optional>

#include "engine/load/source.h"
#include "engine/run/gpu_instance.h"
#include "engine/run/instance.h"

namespace tinyfuse {

// What a model will be asked to do. A GPU loads only the weights and kernels for that.
struct Workload {
  bool run = true;
  bool generate = true;
  bool score = false;
  bool finds_best = false;  // the likeliest token at each position that is scored
  bool encode = false;      // for a graph with a task
  // If these are set, only such a call's kernels compile at load, and others on first use.
  std::optional<Bindings> run_sizes;
  std::optional<int64_t> prompt_tokens;
  bool only_one_token = false;   // is wanted after that prompt
  bool guesses = false;          // tokens after it
  std::optional<int64_t> batch;  // a batch size, in place of that prompt
  bool only_lists = false;       // of texts are encoded
  bool compiles_ahead = true;    // otherwise every kernel waits until it is needed
};

std::unique_ptr<Instance> open_model(const Source& source, const Options& options,
                                     const Workload& workload = {});

// One for each of --devices after the first, each with its own weights.
std::vector<std::unique_ptr<Instance>> open_replicas(const Source& source, const Options& options,
                                                     const Workload& workload);

void note_if_uncached(const Instance& language_model, const Options& options);

}  // namespace tinyfuse
