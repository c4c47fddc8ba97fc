// Judging the results of a random case, and reporting a failure so that it can be reproduced.
#include <charconv>
#include <numeric>

#include "ir/bind.h"
#include "ir/eval/compare.h"
#include "ir/eval/evaluate.h"
#include "ir/read/read_graph.h"
#include "ir/read/read_ops.h"
#include "runtime/weights/safetensors.h"
#include "support/error.h"
#include "tests/fuzz/random_graph.h"

namespace tinyfuse::fuzz {
namespace {

Oracle run_oracle(const RandomCase& test) {
  Oracle oracle{read_graph({"random.json", test.graph_json}).graph};
  oracle.sizes = bind_sizes(inputs_of(oracle.graph), oracle.graph.requirements, test.inputs);
  oracle.outputs = evaluate(oracle.graph, oracle.sizes, leaves_of(test));
  return oracle;
}

std::string write_reproducer(const RandomCase& test) {
  const Path folder = std::filesystem::temp_directory_path() / "tinyfuse-failures";
  std::filesystem::create_directories(folder);
  const std::string stem = folder / fmt::format("seed-{}", test.seed);
  write_file(stem + ".json", test.graph_json);
  write_safetensors(stem + ".safetensors", test.inputs);
  std::string command = fmt::format(", or: tinyfuse check {0}.json --input {0}.safetensors", stem);
  if (test.weights.empty()) return command;
  write_safetensors(stem + "-weights.safetensors", test.weights);
  return fmt::format("{} --weights {}-weights.safetensors", command, stem);
}

}  // namespace

LeafSource leaves_of(const RandomCase& test) {
  return [&test](const Node& node) {
    return (node.op == Op::input ? test.inputs : test.weights).at(node.name);
  };
}

std::string find_mismatch(const RandomCase& test, const Tensors& actual, const Tensors& expected) {
  for (const auto& [name, wanted] : expected) {
    const auto got = actual.find(name);
    if (got == actual.end()) return fmt::format("output {} is missing", name);
    if (got->second.dtype != wanted.dtype) {
      return fmt::format("output {} is {} and should be {}", name, name_of(got->second.dtype),
                         name_of(wanted.dtype));
    }
    const Difference difference = compare(got->second, wanted);
    if (difference.error <= test.tolerances.at(name)) continue;
    return fmt::format("output {} has an error of {:.3g}, over the bound of {}: {}", name,
                       difference.error, test.tolerances.at(name), difference.description);
  }
  return "";
}

std::optional<uint64_t> parse_count(std::string_view text) {
  uint64_t number = 0;
  const auto result = std::from_chars(text.begin(), text.end(), number);
  if (result.ec != std::errc() || result.ptr != text.end()) return std::nullopt;
  return number;
}

std::vector<uint64_t> seeds_to_run(uint64_t count) {
  uint64_t first = 0;
  if (const std::optional<std::string> text = environment("TINYFUSE_SEEDS")) {
    const size_t colon = text->find(':');
    const auto before = parse_count(text->substr(0, colon));
    const auto after = parse_count(colon == std::string::npos ? "" : text->substr(colon + 1));
    if (!before || !after)
      fail("TINYFUSE_SEEDS must be first:count, such as 0:1000, not \"{}\"", *text);
    first = *before;
    count = *after;
  }
  std::vector<uint64_t> seeds(count);
  std::iota(seeds.begin(), seeds.end(), first);
  return seeds;
}

std::string check_seed(uint64_t seed,
                       const std::function<std::string(const RandomCase&, const Oracle&)>& check,
                       RandomCase (*make)(uint64_t)) {
  std::optional<RandomCase> test;
  std::string fault;
  try {
    test = make(seed);
    fault = check(*test, run_oracle(*test));
  } catch (const std::exception& error) {
    fault = fmt::format("exception: {}", error.what());
  }
  if (fault.empty()) return "";
  return fmt::format("seed {0}: {1}\nRun it again with TINYFUSE_SEEDS={0}:1{2}", seed, fault,
                     test ? write_reproducer(*test) : "");
}

std::string missing_from(const std::set<std::string>& covered) {
  std::vector<std::string> wanted = reader::core_op_names();
  wanted.insert(wanted.end(), {"f32", "f16", "bf16", "i32", "i64", "bool"});
  std::string missing;
  for (const std::string& name : wanted) {
    if (!covered.contains(name)) missing += name + " ";
  }
  return missing;
}

}  // namespace tinyfuse::fuzz
