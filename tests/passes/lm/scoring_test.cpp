// Programs that want only some logits, or none: what they compute, and what they leave out.
#include <cmath>

#include "engine/run/cpu_instance.h"
#include "engine/weights/random.h"
#include "ir/plan/select_program.h"
#include "ir/read/read_graph.h"
#include "tests/passes/graphs.h"
#include "tests/stepping.h"

namespace tinyfuse::testing {
namespace {

size_t place_of(const Plan& plan, const std::string& name) {
  const auto found = std::ranges::find(plan.programs, name, &Program::name);
  REQUIRE(found != plan.programs.end());
  return found - plan.programs.begin();
}

// The largest error of a log-probability, for the CPU's graph and for the GPU's.
double score_error(const Graph& source, int64_t tokens, int64_t scored) {
  const Bindings sizes{{"batch", 2}, {"tokens", tokens}, {step::kScored, scored}};
  Tensors leaves = random_leaves(source, sizes);
  const Tensor logits = run(source, sizes, leaves).at("logits");
  const int64_t vocabulary = logits.shape.back();
  const Tensor targets = random_integers("targets", DType::i32, {2, scored}, vocabulary);
  const Compilation compiled = compile(source, {.dtype = DType::f32, .max_batch = 2});
  const Tensors prepared = run(compiled.plan.weights, {}, leaves);
  CpuGraphs graphs = prepare_for_cpu(source, {.max_batch = 2});
  CpuInstance cpu(graphs, [&](const Node& leaf) { return leaves.at(leaf.name); });
  graphs.score = compiled.graphs[place_of(compiled.plan, "score")];
  CpuInstance gpu(graphs, [&](const Node& leaf) { return prepared.at(leaf.name); });
  double largest = 0;
  for (CpuInstance* model : {&cpu, &gpu}) {
    const Tensors results = score(*model, leaves["ids"], targets);
    for (int64_t i = 0; i < targets.count(); ++i) {
      const int64_t row = i / scored * tokens + tokens - scored + i % scored;
      const std::span<const float> all(logits.as<float>() + row * vocabulary, vocabulary);
      double total = 0;
      for (const double logit : all) total += std::exp(logit);
      const double error = std::abs(all[targets.as<int32_t>()[i]] - std::log(total) -
                                    results.at(step::kLogprob).as<float>()[i]);
      if (!(error <= largest)) largest = std::isnan(error) ? INFINITY : error;
    }
  }
  return largest;
}

TEST_CASE("scores are those of the whole logits, whatever the model does with positions") {
  for (const Settings& settings : std::vector<Settings>{
           {},
           {{"positions", "rotary"}, {"kv_heads", "2"}, {"norm", "rms"}, {"gated", "true"}},
           {{"positions", "alibi"}},
           {{"positions", "gathered"}},
           {{"positions", "from_end"}},
           {{"mask", "window"}},
           {{"mask", "additive"}},
           {{"mask", "none"}},
           {{"merge_rows", "true"}},
           {{"merge_heads", "true"}},
           {{"subtract_mean", "true"}}}) {
    const std::string text = source_file("tests/passes/language_model.json");
    const Graph source = read_graph({"model.json", text, "", settings}).graph;
    INFO((settings.empty() ? "" : settings.begin()->first + "=" + settings.begin()->second));
    CHECK(score_error(source, 17, 5) < 1e-4);
    CHECK(score_error(source, 6, 6) < 1e-4);
  }
  CHECK(score_error(small_gpt2({{"vocab_size", "131"}}), 9, 1) < 1e-4);
}

TEST_CASE("scoring stores no logits, on any tier and in any type") {
  const Graph source = small_gpt2({{"vocab_size", "50257"}});
  const auto widest_row = [&](const CompileOptions& options) {
    const Plan plan = compile(source, options).plan;
    const Program& program = plan.programs[place_of(plan, "score")];
    const Bindings sizes = select_call(plan, Role::score, {{"tokens", 16}}).sizes;
    int64_t widest = 0;
    for (const Buffer& buffer : program.buffers) {
      if (buffer.storage != Storage::weight && buffer.storage != Storage::state)
        widest = std::max(widest, evaluate(element_count(buffer.type.shape), sizes) / 16);
    }
    return widest;
  };
  for (const char* arch : {"sm_75", "sm_86", "sm_90a"}) {
    for (const DType dtype : {DType::f32, DType::f16})
      CHECK(widest_row({.target = make_target(arch), .dtype = dtype}) == 786);  // parts of 64
  }
  CHECK(widest_row({.disabled = {"fuse"}}) >= 50257);
}

TEST_CASE("a costly bias on pairs of positions is a table only while that can be kept") {
  const std::string text =
      replaced(source_file("tests/passes/language_model.json"), R"(["slopes", "distance"])",
               R"(["slopes", {"op": "tanh", "in": [{"op": "sin", "in": ["distance"]}]}])");
  const Graph source = read_graph({"model.json", text, "", {{"positions", "alibi"}}}).graph;
  CHECK(score_error(source, 17, 5) < 1e-4);
  const Settings longer = {{"positions", "alibi"}, {"longest", "8192"}};
  const Compilation compiled = compile(read_graph({"model.json", text, "", longer}).graph, {});
  const int64_t capacity = compiled.plan.language_model.value().capacity;
  for (const Graph& graph : compiled.graphs) {
    for (const Node& node : graph.nodes)
      CHECK_MESSAGE(std::ranges::count(node.shape(), Size(capacity)) < 2, node.name);
  }
}

TEST_CASE("from its last attention on, a prefill computes one token") {
  const Plan plan = compile(small_gpt2({{"n_layer", "2"}}), {}).plan;
  const Program& prefill = plan.programs[place_of(plan, "prefill")];
  bool is_past_attention = false;
  for (const Launch& launch : prefill.launches) {
    is_past_attention = is_past_attention || (launch.name.starts_with("h.1") &&
                                              plan.kernels[launch.kernel].kind == "attention");
    const auto flops_at = [&](int64_t tokens) {
      return evaluate(launch.flops,
                      {{step::kBatch, 1}, {step::kTokens, tokens}, {step::kContext, 16}});
    };
    if (launch.name.starts_with("h.") && flops_at(1) > 0)
      CHECK_MESSAGE((flops_at(16) == flops_at(1)) == is_past_attention, launch.name);
  }
  CHECK(is_past_attention);
}

}  // namespace
}  // namespace tinyfuse::testing
