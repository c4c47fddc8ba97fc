// Resolves MODEL and its options to a graph, and to where its weights and tokenizer are.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/load/origins.h"
#include "ir/read/read_graph.h"
#include "passes/compile.h"

namespace tinyfuse {

// What a plan folder says of how it was made.
struct Manifest {
  Path folder;
  GraphSource graph;
  std::vector<CompileOptions> targets;  // one for each architecture
  CompileOptions options;               // those of them that are to be used
  Origins origins;
  std::map<std::string, std::string> checksums;  // by path within the folder
};

class Checkpoint;

// The files that a model's weights were first read from, so that every replica gets the same.
struct KeptWeights {
  std::mutex mutex;
  std::shared_ptr<const Checkpoint> checkpoint;
};

struct Source {
  std::string name;  // MODEL, for messages
  GraphSource text;
  LoadedGraph loaded;
  Origins origins;
  std::optional<Manifest> plan;                                         // if MODEL is a plan folder
  std::shared_ptr<KeptWeights> kept = std::make_shared<KeptWeights>();  // copies share it

  const Graph& graph() const { return loaded.graph; }
};

// `model` is a graph file, a plan folder, a hub name or a checkpoint, which may bring its own
// graph.json. Of a hub model this fetches only the config. Throws an Error for options that
// contradict a plan.
Source resolve_source(const std::string& model, const Options& options);

// The same source for the GPU of `options`, which may take another of a plan's architectures.
Source for_device(Source source, const Options& options);

// Reads no graph, so it handles any checkpoint.
Origins resolve_origins(const std::string& model, const Options& options);

void require_language_model(const Source& source, std::string_view command);
// Explains what a language model needs, for the error about a graph that is not one.
std::string what_a_language_model_is(const std::vector<Declared>& inputs,
                                     const std::vector<Declared>& outputs);

}  // namespace tinyfuse
