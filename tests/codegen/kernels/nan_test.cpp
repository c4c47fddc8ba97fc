// Logits that are NaN, and scores near a mask's fill, stop generation under every schedule.
#include <cmath>

#include "engine/run/cpu_instance.h"
#include "engine/weights/random.h"
#include "tests/codegen/kernels/running.h"
#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {
namespace {

constexpr int kWidth = 64;
constexpr int kTokens = 72;

// A token's embedding is its key and value, and its negative is its query.
Graph mixer() {
  return read_graph({"mixer.json", R"({"format": 1,
    "inputs": {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}},
    "symbols": {"tokens": {"max": 24}},
    "weights": {"table": {"shape": [72, 64]}, "qkv": {"shape": [64, 192]},
                "head": {"shape": [64, 72]}, "bias": {"shape": [72, 72]}},
    "nodes": [
      {"out": "x", "op": "matmul", "in": [{"op": "gather", "in": ["table", "ids"]}, "qkv"]},
      {"out": "q", "op": "slice", "in": ["x"], "axis": 2, "stop": 64},
      {"out": "k", "op": "slice", "in": ["x"], "axis": 2, "start": 64, "stop": 128},
      {"out": "v", "op": "slice", "in": ["x"], "axis": 2, "start": 128},
      {"out": "j", "op": "iota", "size": "tokens"},
      {"out": "causal", "op": "le", "in": ["j", {"op": "reshape", "in": ["j"], "shape": [-1, 1]}]},
      {"out": "s", "op": "matmul", "in": ["q", {"op": "transpose", "in": ["k"], "perm": [0, 2, 1]}]},
      {"out": "masked", "op": "where", "in": ["causal", {"op": "mul", "in": ["s", 0.5]}, -1e4]},
      {"out": "mix", "op": "matmul", "in": [{"op": "softmax", "in": ["masked"]}, "v"]},
      {"out": "logits", "op": "add", "in": [{"op": "matmul", "in": ["mix", "head"]},
                                            {"op": "gather", "in": ["bias", "ids"]}]}],
    "outputs": ["logits"]})"})
      .graph;
}

// After the token 2 one logit is NaN, after 3 one is inf, and after 4 all are -inf. The token 5 has
// a score of -12,800 against itself. None of these is ever drawn.
Tensors mixer_weights() {
  Tensors weights{{"table", random_floats("table", DType::f32, {kTokens, kWidth}, 0, 0.3)},
                  {"qkv", Tensor::zeros(DType::f32, {kWidth, 3 * int64_t{kWidth}})},
                  {"head", random_floats("head", DType::f32, {kWidth, kTokens}, 0, 0.3)},
                  {"bias", Tensor::zeros(DType::f32, {kTokens, kTokens})}};
  for (int i = 0; i < kWidth; ++i) {
    weights["table"].set(5 * kWidth + i, 20.0);
    for (int part = 0; part < 3; ++part)
      weights["qkv"].set((3 * i + part) * kWidth + i, part == 0 ? -1.0 : 1.0);
  }
  for (int i = 0; i < kTokens; ++i) {
    for (const int bad : {2, 3, 4, 5}) weights["bias"].set(i * kTokens + bad, -1000.0);
  }
  for (int i = 0; i < kTokens; ++i) weights["bias"].set(4 * kTokens + i, -INFINITY);
  weights["bias"].set(2 * kTokens + 70, NAN);
  weights["bias"].set(3 * kTokens + 9, INFINITY);
  return weights;
}

void check_stops(Instance& model) {
  Scheduler scheduler(model, std::nullopt);  // so that later texts get the pages that NaN was in
  const auto generate = [&](const std::vector<int32_t>& prompt, const Sampling& sampling) {
    return run_alone(scheduler, {prompt, 2, sampling}).size();
  };
  REQUIRE(model.language_model().cache_obstacle == "");
  for (const int32_t bad : {2, 3, 4, 5}) {
    CAPTURE(bad);
    for (const Sampling& sampling : {Sampling{}, Sampling{.temperature = 1, .top_k = 5}}) {
      check_error([&] { generate({bad}, sampling); }, "logits are NaN");  // by a decode step
      check_error([&] { generate({bad, bad, bad}, sampling); }, "mask's fill of -10000");
    }
    CHECK(generate({1, 0}, {}) == 2);
  }
}

TEST_CASE("NaN logits, and scores near a mask's fill, are an error that leaves the model usable") {
  const Gpu gpu = require_gpu();
  const Graph graph = mixer();
  const Tensors tensors = mixer_weights();
  const LeafSource weights = [&](const Node& leaf) { return tensors.at(leaf.name); };
  CpuInstance on_cpu(prepare_for_cpu(graph, {}), weights);
  check_stops(on_cpu);
  CHECK_FALSE(contains(on_cpu.language_model().nan_causes, "f16"));
  for (const Target& target : targets_of(gpu)) {
    GpuInstance model =
        load_on(gpu, graph, {.target = target, .schedule = DecodeMode::launches}, weights);
    check_stops(model);
    CHECK(contains(model.language_model().nan_causes, "largest in f16"));
    if (!target.dependent_launch()) continue;
    REQUIRE(std::ranges::count(model.plan().programs, DecodeMode::persistent, &Program::schedule) >
            0);
    GpuInstance persistent(model.loaded(), {}, DecodeMode::persistent);
    check_stops(persistent);
  }
  GpuInstance unfused =
      load_on(gpu, graph, {.target = targets_of(gpu).back(), .disabled = {"attention"}}, weights);
  check_stops(unfused);
}

TEST_CASE("such a model's whole graph is computed as it is written, and its scores are NaN") {
  const Gpu gpu = require_gpu();
  const Graph graph = mixer();
  Tensors tensors = mixer_weights();
  const Tensor ids = tensors["ids"] = make_ids(std::vector{5, 1, 0}, {1, 3});
  const LeafSource leaves = [&](const Node& leaf) { return tensors.at(leaf.name); };
  const Tensor expected = evaluate(graph, {{"batch", 1}, {"tokens", 3}}, leaves).at("logits");
  CpuInstance on_cpu(prepare_for_cpu(graph, {}), leaves);
  GpuInstance on_gpu = load_on(gpu, graph, {.target = targets_of(gpu)[0]}, leaves);
  for (Instance* model : std::vector<Instance*>{&on_cpu, &on_gpu}) {
    const Tensor logits = model->run({{"ids", ids}}).at("logits");
    CHECK(logits.as<float>()[0] == doctest::Approx(expected.as<float>()[0]).epsilon(0.01));
    CHECK(std::isnan(score(*model, ids, ids).at("logprob").as<float>()[0]));
  }
}

}  // namespace
}  // namespace tinyfuse::testing
