// Declares the compiler's entry points: from a graph to a plan, and to the graphs for the CPU.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/encoding.h"
#include "ir/plan/kernel.h"
#include "ir/plan/select_program.h"
#include "passes/graph/outline.h"
#include "passes/lm/language_model.h"
#include "passes/lower/tiles.h"
#include "passes/pass_list.h"

namespace tinyfuse {

struct CompileOptions {
  Target target;
  std::optional<DType> dtype;  // unset: f16 for a language model, else the graph's own types
  int64_t max_batch = 1;       // for a language model
  std::optional<int64_t> max_context;
  std::set<std::string> disabled;  // names from optional_passes()
  DecodeMode schedule = DecodeMode::automatic;
  std::optional<Code> quantize;  // int8 or fp8, for the weights that `encodings` does not name
  bool has_fp8_cache = false;
  StoredEncodings encodings;
  TileSettings tiles;
  int64_t multiprocessors = kTypicalMultiprocessors;  // of the card that tiles are chosen for
  // Of a language model: whether it gets a score program, and prefill and decode programs.
  bool scores = true;
  bool generates = true;
  bool finds_best = true;     // in that score program, which costs a small model several percent
  int64_t forward_batch = 1;  // the rows that its forward program takes, if more than max_batch
  std::optional<CallChoice> only;  // if set, programs that this call does not run may be left out
  PassObserver observe;
  std::set<std::string> donated;  // inputs that a call may write over, once it has read them
  // Of a graph with a task: the node that gives its result, which brings encode programs; their
  // type, unless `dtype` is set; and whether it gets forward programs too.
  std::optional<NodeId> task_result;
  DType task_dtype = DType::f16;
  bool forwards = true;

  bool runs(const std::string& pass) const { return !disabled.contains(pass); }
};

// What a program is scheduled from.
struct ProgramSource {
  Program header;  // with no buffers or launches
  std::shared_ptr<const Graph> graph;
  std::string origin;  // that graph's name, from subject::graph_of
};

struct Compilation {
  Plan plan;                    // its kernels have no source yet
  std::vector<Kernel> kernels;  // one for each of plan.kernels
  // One for each of plan.programs: the graph that it computes. Weight nodes here name outputs of
  // plan.weights.
  std::vector<Graph> graphs;
  std::vector<ProgramSource> sources;            // likewise
  std::vector<std::vector<TileChoice>> choices;  // likewise
  std::set<std::string> kernel_names;
  std::optional<CallChoice> call;  // CompileOptions::only, with every size
  Outline outline;                 // of the source graph
};

// Throws an Error for options that do not fit the graph.
Compilation compile(const Graph& graph, const CompileOptions& options);

// What the CPU evaluator runs. These graphs keep the source's types and read its weights.
struct CpuGraphs {
  std::vector<Declared> inputs;  // with those that `forward` does not read
  Graph forward;
  std::optional<LanguageModel> language_model;
  std::optional<Graph> step;    // if the cache was derived: for prefill and decode alike
  std::optional<Graph> score;   // of a language model
  std::optional<Graph> encode;  // of a graph with a task
  bool packs_texts = false;     // or else `encode` takes one at a time
  std::vector<std::string> notes;
};
CpuGraphs prepare_for_cpu(const Graph& graph, const CompileOptions& options);

}  // namespace tinyfuse
