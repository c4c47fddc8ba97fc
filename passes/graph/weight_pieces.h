// Cuts the work on one weight buffer out of a plan's weight graph, as a graph for the GPU to run.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace tinyfuse {

// Equal layers give equal graphs, which have none of their names.
struct WeightPiece {
  static constexpr const char* kRows = "rows";      // the symbol of a graph that takes slices
  static constexpr const char* kResult = "result";  // output: the buffer, or some of its rows
  // Output f32: the largest magnitude in each of those rows, which shows whether they are finite.
  static constexpr const char* kLargest = "largest";

  struct Input {
    NodeId node;  // of the weight graph. A stored weight comes in the type that it is stored in.
    bool is_sliced = false;  // to the same rows as the result
  };

  Graph graph;  // whose inputs are named "0", "1", ...
  std::vector<Input> inputs;
  int64_t slice_rows = 0;  // that one run makes at most
  bool is_copy = false;    // of its one input, so it needs no kernel
};

// In elements.
struct PieceSizes {
  int64_t least = 1 << 18;  // a smaller tensor is left to the CPU
  int64_t slice = 1 << 25;  // a larger result is made in slices, if its rows come from stored rows
};

// `stored` has the types of the weights that can be read from a file as they are. Gives nothing
// unless the buffer is a large matrix made from such weights, by work that gives the same bits on
// every device: moves, casts and products. Sums depend on their order, so they stay on the CPU.
std::optional<WeightPiece> cut_piece(const Graph& work, NodeId result,
                                     const std::map<std::string, DType>& stored,
                                     const PieceSizes& sizes);

}  // namespace tinyfuse
