// Writing graphs briefly, and running them on seeded tensors.
#include "tests/passes/graphs.h"

#include <algorithm>
#include <sstream>

#include "engine/weights/random.h"
#include "ir/eval/compare.h"
#include "ir/read/read_graph.h"

namespace tinyfuse::testing {
namespace {

void append(std::string& list, const std::string& item) {
  list += (list.empty() ? "" : ", ") + item;
}

std::string rest_of(std::istream& words) {
  std::string rest;
  std::getline(words, rest, ';');
  return rest;
}

// The node that follows "NAME =".
std::string node_text(const std::string& name, std::istream& words) {
  std::string op;
  words >> op;
  std::string operands;
  for (std::string word; words >> word && word != "|";) append(operands, "`" + word + "`");
  const std::string attributes = rest_of(words);
  return fmt::format("{{`out`: `{}`, `op`: `{}`, `in`: [{}]{}{}}}", name, op, operands,
                     attributes.empty() ? "" : ", ", attributes);
}

double largest_error(const Tensors& actual, const Tensors& expected) {
  double largest = 0;
  for (const auto& [name, tensor] : expected)
    largest = std::max(largest, compare(actual.at(name), tensor).error);
  return largest;
}

}  // namespace

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
  return text;
}

Graph graph_of(const std::string& statements) {
  std::map<std::string, std::string> lists;
  std::istringstream all(statements);
  for (std::string statement; std::getline(all >> std::ws, statement, ';');) {
    std::istringstream words(statement);
    std::string first;
    std::string second;
    words >> first >> second;
    if (second == "=") {
      append(lists["node"], node_text(first, words));
    } else if (first == "output") {
      append(lists[first], "`" + second + "`");
    } else {
      std::string dtype;
      words >> dtype;
      append(lists[first],
             fmt::format("`{}`: {{`dtype`: `{}`, `shape`: [{}]}}", second, dtype, rest_of(words)));
    }
  }
  lists.try_emplace("output", "`y`");
  const std::string text = fmt::format(
      "{{`format`: 1, `inputs`: {{{}}}, `weights`: {{{}}}, `nodes`: [{}], `outputs`: [{}]}}",
      lists["input"], lists["weight"], lists["node"], lists["output"]);
  return read_graph({"test.json", replaced(text, "`", "\"")}).graph;
}

std::string source_file(const std::string& path) {
  return read_file(Path(TINYFUSE_SOURCE_DIR) / path);
}

Graph small_gpt2(Settings settings) {
  settings.insert({{"n_layer", "2"},
                   {"n_embd", "64"},
                   {"n_head", "4"},
                   {"vocab_size", "50"},
                   {"n_positions", "24"}});
  return read_graph({"gpt2.json", source_file("models/gpt2.json"), "", settings}).graph;
}

Tensors random_leaves(const Graph& graph, const Bindings& sizes) {
  Tensors leaves = random_inputs(graph, sizes);
  for (const NodeId id : nodes_of(graph, Op::weight))
    leaves[graph[id].name] = random_weight(graph, id);
  return leaves;
}

Tensors run(const Graph& graph, const Bindings& sizes, const Tensors& leaves) {
  return evaluate(graph, sizes, [&](const Node& leaf) { return leaves.at(leaf.name); });
}

double error_against(const Graph& source, const Graph& changed, const Bindings& sizes) {
  const Tensors leaves = random_leaves(source, sizes);
  return largest_error(run(changed, sizes, leaves), run(source, sizes, leaves));
}

double error_against(const Graph& source, const Compilation& compiled, const Bindings& sizes) {
  const Tensors leaves = random_leaves(source, sizes);
  Tensors prepared = run(compiled.plan.weights, {}, leaves);
  prepared.insert(leaves.begin(), leaves.end());
  return largest_error(run(compiled.graphs[last_forward(compiled)], sizes, prepared),
                       run(source, sizes, leaves));
}

}  // namespace tinyfuse::testing
