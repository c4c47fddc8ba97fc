// Finds the values of a graph's symbols from the tensors that a caller gives it.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"
#include "ir/tensor.h"

namespace tinyfuse {

struct Declared {
  std::string name;
  TensorType type;
};

std::vector<Declared> inputs_of(const Graph& graph);
std::vector<Declared> outputs_of(const Graph& graph);

bool is_symbol(const Size& size);

// Throws an Error if no tensors could tell the value of some symbol.
void check_solvable(const std::vector<Declared>& inputs);

// Throws an Error that names the input if one is missing, has another type or shape, or puts a
// symbol outside its bounds; or with the requirement's message if one is not met.
Bindings bind_sizes(const std::vector<Declared>& inputs,
                    const std::vector<Requirement>& requirements, const Tensors& given);

// Halves the inputs' sizes, outermost first, until `size` is at most `most`.
Bindings shrunk(const std::vector<Declared>& inputs, Bindings values, const Size& size,
                int64_t most);

}  // namespace tinyfuse
