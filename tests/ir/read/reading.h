// Short ways to write a graph, read it and run it.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "ir/bind.h"
#include "ir/eval/evaluate.h"
#include "ir/read/read_graph.h"
#include "tests/testing.h"

namespace tinyfuse::testing {

// A graph whose output is y. Here ` stands for a double quote, and `more` holds further keys.
inline std::string graph_text(const std::string& inputs, const std::string& nodes,
                              const std::string& more = "") {
  std::string text = "{`format`: 1, " + more + (more.empty() ? "" : ", ") + "`inputs`: {" + inputs +
                     "}, `nodes`: [" + nodes + "], `outputs`: [`y`]}";
  std::replace(text.begin(), text.end(), '`', '"');
  return text;
}

inline std::string input(const std::string& name, const std::string& shape,
                         const std::string& dtype = "f32") {
  return fmt::format("`{}`: {{`dtype`: `{}`, `shape`: [{}]}}", name, dtype, shape);
}

inline std::string node(const std::string& out, const std::string& op, const std::string& in,
                        const std::string& attributes = "") {
  return fmt::format("{{`out`: `{}`, `op`: `{}`, `in`: [{}]{}{}}}", out, op, in,
                     attributes.empty() ? "" : ", ", attributes);
}

inline Graph read(const std::string& text) { return read_graph({"my.json", text}).graph; }

inline std::string output_type(const Graph& graph) {
  return to_string(graph[graph.outputs.at(0).node].type);
}

// Holds 0, 1, 2, ...
inline Tensor counting(const std::vector<int64_t>& shape, DType dtype = DType::f32) {
  Tensor tensor = Tensor::zeros(dtype, shape);
  for (int64_t k = 0; k < tensor.count(); ++k) tensor.set(k, k);
  return tensor;
}

inline Tensor run(const Graph& graph, const Tensors& given = {}) {
  const Bindings sizes = bind_sizes(inputs_of(graph), graph.requirements, given);
  return evaluate(graph, sizes, [&](const Node& leaf) { return given.at(leaf.name); }).at("y");
}

using Numbers = std::vector<double>;

inline Numbers numbers_of(const Tensor& tensor) {
  Numbers numbers;
  for (int64_t k = 0; k < tensor.count(); ++k) numbers.push_back(as_double(tensor.get(k)));
  return numbers;
}

template <class Work>
void check_error(Work&& work, const std::string& part) {
  const std::string message = error_of(work);
  CHECK_MESSAGE(contains(message, part), message, " lacks ", part);
}

inline void check_refused(const std::string& text, const std::string& part) {
  check_error([&] { read(text); }, part);
}

}  // namespace tinyfuse::testing
