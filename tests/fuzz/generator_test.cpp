// The generator's promises: it reaches everything, and its bounds pass right results, not wrong.
#include <algorithm>
#include <cmath>

#include "ir/builder.h"
#include "ir/eval/compare.h"
#include "ir/eval/evaluate.h"
#include "tests/fuzz/draft.h"
#include "tests/testing.h"

namespace tinyfuse::fuzz {
namespace {

// The most f32 ulps by which a kernel's result may be off.
int slack_of(const Node& node) {
  using enum Pointwise;
  if (!is_float(node.type.dtype)) return 0;
  if (node.op == Op::matmul || node.op == Op::scan || node.combines) return 2;
  if (node.op == Op::reduce) return node.reduction == Reduction::sum ? 2 : 0;
  if (node.op != Op::pointwise) return 0;
  if (std::set{neg, abs, floor, relu, min, max, where}.contains(node.function)) return 0;
  return info_of(node.function).cost == 1 ? 1 : 2;
}

// Runs the graph as kernels might: 16-bit values stay in f32 but for casts and some stores, and
// the last bits of every inexact result are disturbed.
Tensors imitate_kernels(const RandomCase& test, const Oracle& oracle, double store_probability) {
  Random random{test.seed};
  Tensors leaves = test.inputs;
  leaves.insert(test.weights.begin(), test.weights.end());
  Builder wide;
  std::vector<NodeId> moved;
  for (const Node& source : oracle.graph.nodes) {
    Node node = source;
    for (NodeId& input : node.inputs) input = moved[input];
    const bool half = is_half(source.type.dtype);
    const bool keeps_type = node.op == Op::input || node.op == Op::weight || node.op == Op::cast;
    if (half && !keeps_type) node.type.dtype = DType::f32;
    NodeId id = wide.add(node);
    if (half) id = wide.cast(id, DType::f32);
    if (const int slack = slack_of(source); slack > 0) {
      const Tensor factors = Tensor::zeros(DType::f32, evaluate(node.shape(), oracle.sizes));
      for (int64_t i = 0; i < factors.count(); ++i) {
        factors.as<float>()[i] = 1 + 0x1p-23f * static_cast<float>(random.between(-slack, slack));
      }
      const std::string name = "$noise" + std::to_string(id);
      leaves[name] = factors;
      id = wide.pointwise(Pointwise::mul, {id, wide.leaf(Op::input, name, wide[id].type)});
    }
    if (half && random.chance(store_probability)) {
      id = wide.cast(wide.cast(id, source.type.dtype), DType::f32);
    }
    moved.push_back(id);
  }
  for (const Output& output : oracle.graph.outputs) {
    const DType dtype = oracle.graph[output.node].type.dtype;
    wide.graph.outputs.push_back({output.name, wide.cast(moved[output.node], dtype)});
  }
  return evaluate(wide.graph, oracle.sizes, [&](const Node& node) { return leaves.at(node.name); });
}

TEST_CASE("the bounds hold for arithmetic like a kernel's, and everything is reached") {
  std::set<std::string> covered;
  std::map<double, double> worst;  // for each bound, the largest error under it
  int64_t nodes = 0;
  const auto check = [&](const RandomCase& test, const Oracle& oracle) {
    nodes += test.nodes;
    covered.insert(test.covers.begin(), test.covers.end());
    const Tensors actual = imitate_kernels(test, oracle, test.seed % 2 == 0 ? 0 : 0.3);
    for (const auto& [name, bound] : test.tolerances) {
      worst[bound] =
          std::max(worst[bound], compare(actual.at(name), oracle.outputs.at(name)).error);
    }
    return find_mismatch(test, actual, oracle.outputs);
  };
  const std::vector<uint64_t> seeds = seeds_to_run(500);
  for (const uint64_t seed : seeds) {
    const std::string report = check_seed(seed, check);
    CHECK_MESSAGE(report.empty(), report);
  }
  for (const auto& entry : worst) {
    MESSAGE(fmt::format("bound {}: largest error {:.2g}", entry.first, entry.second));
  }
  if (seeds.size() < 500) return;

  for (const auto& entry : worst) CHECK(entry.second >= entry.first / 50);  // no bound is idle
  CHECK(static_cast<double>(nodes) / seeds.size() == doctest::Approx(15).epsilon(0.1));
  CHECK(missing_from(covered) == "");
  for (const std::string feature : {"size 0",
                                    "symbolic size",
                                    "extreme values",
                                    "output with users",
                                    "reshape: -1",
                                    "slice: backwards",
                                    "scatter: accumulate",
                                    "reduction: outer axis",
                                    "matmul: few 16-bit rows",
                                    "matmul: many 16-bit rows",
                                    "matmul: transposed",
                                    "weight",
                                    "siblings: with a bias",
                                    "siblings: with no bias",
                                    "gate: siblings",
                                    "gate: halves",
                                    "gate: interleaved",
                                    "rotary: negated half",
                                    "rotary: halves",
                                    "rotary: interleaved",
                                    "rotary: computed angles",
                                    "rotary: part of a head",
                                    "near miss: gate, odd size",
                                    "near miss: gate, half as output",
                                    "near miss: gate, three ways",
                                    "near miss: rotary, odd size",
                                    "near miss: rotary, half as output",
                                    "near miss: rotary, three ways",
                                    "attention: causal",
                                    "attention: window",
                                    "attention: boolean input",
                                    "attention: additive",
                                    "attention: finite fill",
                                    "attention: fully masked row",
                                    "attention: guard",
                                    "attention: NaN guard",
                                    "attention: late division",
                                    "attention: merged heads",
                                    "attention: scale on both",
                                    "attention: operands cast to f32",
                                    "attention: tanh cap",
                                    "attention: bias",
                                    "attention: grouped heads",
                                    "attention: packed",
                                    "attention: cross",
                                    "attention: one query",
                                    "attention: spelled out",
                                    "near miss: other axis",
                                    "near miss: other max",
                                    "near miss: other sum",
                                    "near miss: second user",
                                    "near miss: output"}) {
    CHECK_MESSAGE(covered.contains(feature), feature);
  }
}

TEST_CASE("large cases are lopsided, and of every kind") {
  std::set<std::string> covered;
  int64_t longest = 0;
  for (const uint64_t seed : seeds_to_run(60)) {
    const RandomCase test = large_case(seed);
    covered.insert(test.covers.begin(), test.covers.end());
    for (const auto& [name, x] : test.inputs) {
      if (x.shape.size() > 1) longest = std::max(longest, std::ranges::max(x.shape));
    }
  }
  if (environment("TINYFUSE_SEEDS")) return;
  CHECK(longest > 50'000);
  for (const std::string feature :
       {"exact sum", "softmax or norm", "long K", "odd K", "attention", "any ops"})
    CHECK_MESSAGE(covered.contains("large: " + feature), feature);
}

TEST_CASE("a seed always gives the same case") {
  const RandomCase first = random_case(7);
  const RandomCase again = random_case(7);
  CHECK(first.graph_json == again.graph_json);
  CHECK(first.graph_json != random_case(8).graph_json);
  for (const auto& [name, x] : first.inputs) CHECK(compare(again.inputs.at(name), x).error == 0);
}

TEST_CASE("a wrong result is reported with its seed and files that reproduce it") {
  const testing::TemporaryFolder folder;
  const std::string usual = std::filesystem::temp_directory_path();
  setenv("TMPDIR", folder.path.c_str(), 1);
  uint64_t seed = 0;
  while (!random_case(seed).covers.contains("gate: siblings")) ++seed;
  const std::string report = check_seed(seed, [](const RandomCase& test, const Oracle& oracle) {
    Tensors zeros;
    for (const auto& [name, y] : oracle.outputs) zeros[name] = Tensor::zeros(y.dtype, y.shape);
    return find_mismatch(test, zeros, oracle.outputs);
  });
  setenv("TMPDIR", usual.c_str(), 1);
  CHECK(testing::contains(report, fmt::format("seed {}: output", seed)));
  const std::string stem = folder.path / fmt::format("tinyfuse-failures/seed-{}", seed);
  CHECK(testing::contains(report, fmt::format("tinyfuse check {0}.json --input {0}.safetensors "
                                              "--weights {0}-weights.safetensors",
                                              stem)));
  CHECK(read_file(stem + ".json") == random_case(seed).graph_json);
  CHECK(std::filesystem::exists(stem + ".safetensors"));
  CHECK(std::filesystem::exists(stem + "-weights.safetensors"));
}

}  // namespace
}  // namespace tinyfuse::fuzz
