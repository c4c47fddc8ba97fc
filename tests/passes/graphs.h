// Short ways to write a graph, and to compare what a pass makes of it with the oracle.
#pragma once

#include <algorithm>
#include <map>
#include <string>

#include "ir/eval/evaluate.h"
#include "passes/compile.h"
#include "tests/testing.h"

namespace tinyfuse::testing {

using Settings = std::map<std::string, std::string>;

std::string replaced(std::string text, const std::string& from, const std::string& to);

// Reads a graph from statements that end in semicolons, in which ` stands for a double quote:
//   input x f32 `rows`, 8;  weight w f32 8, 4;  y = matmul x w;  z = cast y | `dtype`: `f16`;
//   output z;
// Without an `output`, it is y.
Graph graph_of(const std::string& statements);

std::string source_file(const std::string& path);
Graph small_gpt2(Settings settings = {});

// Seeded weights and inputs.
Tensors random_leaves(const Graph& graph, const Bindings& sizes);
Tensors run(const Graph& graph, const Bindings& sizes, const Tensors& leaves);

// The largest relative error among the outputs of `changed`, on the random leaves of `source`.
double error_against(const Graph& source, const Graph& changed, const Bindings& sizes);
// The same for the forward program that compile() makes, with its weight graph.
double error_against(const Graph& source, const Compilation& compiled, const Bindings& sizes);

// The most general forward program. Only a score program comes after it.
inline size_t last_forward(const Compilation& compiled) {
  return compiled.graphs.size() - 1 -
         std::ranges::count(compiled.plan.programs, Role::score, &Program::role);
}

inline size_t count_of(const Graph& graph, Op op) { return nodes_of(graph, op).size(); }

}  // namespace tinyfuse::testing
