// The compiler's entry points: from a graph to a plan, and to the graphs that the CPU runs.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/kernel.h"
#include "ir/plan.h"

namespace tinyfuse {

struct CompileOptions {
  Target target;
  std::optional<DType> dtype;  // unset: f16 for a language model, else the graph's own types
  int64_t max_batch = 1;       // for a language model
  std::optional<int64_t> max_context;
  std::set<std::string> disabled;  // names from optional_passes()
  Schedule schedule = Schedule::automatic;
  bool quantized = false;
};

struct Compilation {
  Plan plan;                    // its kernels have no source yet
  std::vector<Kernel> kernels;  // one for each of plan.kernels
  // One for each of plan.programs: the graph that it computes. Weight nodes here name outputs of
  // plan.weights.
  std::vector<Graph> graphs;
};

// Throws an Error for options that do not fit the graph.
Compilation compile(const Graph& graph, const CompileOptions& options);

// The passes that --disable accepts.
std::vector<std::string> optional_passes();

// A graph with one integer [batch, tokens] input and an output named `logits`.
bool is_language_model(const Graph& graph);

// What the CPU evaluator runs. These graphs keep the source's types and read its weights.
struct CpuGraphs {
  Graph forward;
  std::optional<LanguageModel> language_model;
  // If the cache was derived: from step::kIds, kSlots and kLengths to step::kLogits.
  std::optional<Graph> step;
  std::vector<std::string> notes;
};
CpuGraphs prepare_for_cpu(const Graph& graph, const CompileOptions& options);

}  // namespace tinyfuse
