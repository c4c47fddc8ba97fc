// Seeded random graphs with their inputs, and what it takes to judge a run of one.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ir/eval/evaluate.h"
#include "ir/graph.h"
#include "ir/tensor.h"

namespace tinyfuse::fuzz {

// The bound on an output's relative L2 error, by the coarsest type that rounded on the way to it.
// An output that no float arithmetic touched must be exact.
constexpr double tolerance_of(DType coarsest) {
  if (coarsest == DType::bf16) return 5e-2;
  return coarsest == DType::f16 ? 6e-3 : 2e-5;
}

struct RandomCase {
  uint64_t seed = 0;
  std::string graph_json;
  int nodes = 0;  // as the JSON has them
  Tensors inputs;
  Tensors weights;
  std::map<std::string, double> tolerances;  // for each output
  std::optional<bool> fuses_attention;       // unset where either would be right
  // Its ops, its types, and features such as "attention: window" or "size 0".
  std::set<std::string> covers;
};

RandomCase random_case(uint64_t seed);
// A few ops on large and lopsided tensors. An input has up to 2^18 elements, or as many as
// TINYFUSE_ELEMENTS says.
RandomCase large_case(uint64_t seed);

// Serves the case's inputs and weights, for as long as it lives.
LeafSource leaves_of(const RandomCase& test);

// The graph as it is read, and its results on the CPU.
struct Oracle {
  Graph graph;
  Bindings sizes;
  Tensors outputs;
};

// Empty if every output is within its bound. Otherwise it names one that is not.
std::string find_mismatch(const RandomCase& test, const Tensors& actual, const Tensors& expected);

// The whole number that the text is, if it is one.
std::optional<uint64_t> parse_count(std::string_view text);

// Seeds 0 to count - 1, unless TINYFUSE_SEEDS=first:count says otherwise.
std::vector<uint64_t> seeds_to_run(uint64_t count);

// Calls `check`, which returns what is wrong or else nothing. If it finds a fault or throws, this
// writes the graph and its tensors to files, and returns a report that names them and the seed.
std::string check_seed(uint64_t seed,
                       const std::function<std::string(const RandomCase&, const Oracle&)>& check,
                       RandomCase (*make)(uint64_t) = random_case);

// The core ops and types that are not among `covered`, separated by spaces.
std::string missing_from(const std::set<std::string>& covered);

}  // namespace tinyfuse::fuzz
