// Loads a graph's weight nodes from a checkpoint, from memory, or at random.
#pragma once

#include "engine/weights/finite_weights.h"
#include "runtime/loaded_plan.h"
#include "runtime/weights/safetensors.h"

namespace tinyfuse {

// It works as a LeafSource, is safe to call from several threads, and keeps no tensor. It also
// gives the parts of quantized weights, by the names of ir/encoding.h.
struct Weights {
  LeafSource load;
  std::map<std::string, WeightName> parameters;  // those that must be finite, by their nodes' names
  StoredTensors stored;  // likewise, those that `load` only reads from a file and converts

  Tensor operator()(const Node& node) const { return load(node); }
};

// Downloads the weights if need be, and checks every one's name and shape before it reads any.
// Their values are checked as they are read.
Weights open_weights(const Source& source);

Weights random_weights(const Graph& graph, const StoredEncodings& encodings = {});

// For the CPU. Reads all of a checkpoint's weights now, so that no call depends on its files.
LeafSource load_weights(const Source& source);

WeightBytes bytes_of(Tensor tensor);

// Runs the plan's work on weights on the CPU, a buffer at a time.
Tensor prepare_weight(const Graph& work, const Weights& weights, const std::string& name);
WeightSource prepare_weights(const Plan& plan, Weights weights);

// Keeps each tensor that `weights` gives. Copies share them, also between threads.
LeafSource remember(LeafSource weights);

}  // namespace tinyfuse
