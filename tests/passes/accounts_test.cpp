// What a launch says of itself: the nodes that it computes, its cost, and why it is not fused.
#include <algorithm>
#include <utility>

#include "ir/plan/select_program.h"
#include "ir/read/read_graph.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

using Lines = std::vector<std::string>;

std::vector<Launch> launches_of(const std::string& statements, const CompileOptions& options = {}) {
  return compile(graph_of(statements), options).plan.programs.back().launches;
}

Lines formulas_of(const Launch& launch) {
  Lines lines;
  for (const ComputedNode& node : launch.nodes) lines.push_back(to_string(node));
  return lines;
}

const Launch& launch_named(const Program& program, const std::string& name) {
  const auto found = std::ranges::find(program.launches, name, &Launch::name);
  REQUIRE(found != program.launches.end());
  return *found;
}

Graph model(const std::string& path, const Settings& settings) {
  return read_graph({path, source_file(path), "", settings}).graph;
}

TEST_CASE("a launch gives its nodes as they were written") {
  const auto launches = launches_of(
      "input x f32 64, 4, 2; weight b f32 64; t = reshape x | `shape`: [64, 8]; u = transpose t; s "
      "= sub b u;"
      "p = pow s 2; m = mul p p; y = softmax m;");
  REQUIRE(launches.size() == 1);
  CHECK(formulas_of(launches[0]) ==
        Lines{"s = sub(b, u)", "p = pow(s, 2)", "m = mul(p, p)", "y = softmax(m)"});
}

TEST_CASE("an attention has the nodes that it was recognised from") {
  const Plan plan = compile(small_gpt2(), {}).plan;
  CHECK(formulas_of(launch_named(plan.programs[0], "h.0.attn.mix")) ==
        Lines{"attn.scores = matmul(attn.q, transpose(attn.k))",
              "attn.scaled = mul(attn.scores, 0.25)",
              "attn.masked = where(causal, attn.scaled, -inf)",
              "attn.probabilities = softmax(attn.masked)",
              "attn.mix = matmul(attn.probabilities, attn.v)"});
}

TEST_CASE("every matmul of a model is in the launch of a matmul or an attention") {
  for (const Graph& graph : {small_gpt2(), model("models/llama.json", {{"num_hidden_layers", "2"}}),
                             model("models/bert.json", {{"num_hidden_layers", "2"}})}) {
    for (const std::set<std::string>& disabled : {std::set<std::string>{}, {"attention", "fuse"}}) {
      const Compilation compiled = compile(graph, {.disabled = disabled});
      const Plan& plan = compiled.plan;
      std::map<std::string, std::set<std::string>> kinds;
      for (const Launch& launch : plan.programs[last_forward(compiled)].launches) {
        for (const ComputedNode& node : launch.nodes)
          kinds[node.name].insert(plan.kernels[launch.kernel].kind);
      }
      for (const NodeId id : nodes_of(graph, Op::matmul)) {
        const std::string& name = graph[id].name;
        const bool is_attention = name.ends_with(".scores") || name.ends_with(".mix");
        CHECK_MESSAGE(
            kinds[name].contains(is_attention && disabled.empty() ? "attention" : "matmul"), name);
      }
    }
  }
}

TEST_CASE("a node that two kernels compute is marked in both") {
  const auto launches = launches_of(
      "input x f32 64, 32; d = mul x 2; t = transpose d; y = neg t;"
      "r = reshape d | `shape`: [-1]; z = abs r; output y; output z;");
  REQUIRE(launches.size() == 2);
  for (const Launch& launch : launches)
    CHECK(formulas_of(launch)[0] == "d = mul(x, 2), shared with another kernel");
}

TEST_CASE("a layer's kernels name no node of another layer, though they share its tables") {
  const Plan plan = compile(model("models/llama.json", {{"num_hidden_layers", "3"}}), {}).plan;
  for (const Program& program : plan.programs) {
    if (program.schedule == DecodeMode::persistent) continue;
    for (const ComputedNode& node : launch_named(program, "layers.2.self_attn.q_k_v").nodes)
      CHECK_MESSAGE(!node.name.starts_with("layers.0."), program.name, ": ", node.name);
  }
}

TEST_CASE("a kernel claims no node that it only scales, copies or repeats") {
  const auto lines_of = [](const std::string& statements, const CompileOptions& options = {}) {
    std::vector<Lines> lines;
    for (const Launch& launch : launches_of(statements, options))
      lines.push_back(formulas_of(launch));
    return lines;
  };
  CHECK(lines_of("input x f16 512, 512; input w f16 512, 511; y = matmul x w;")[0] ==
        Lines{"w.transposed = transpose(w)"});
  CHECK(lines_of("input x f32 8; output x;")[0] == Lines{"x = copy(x)"});
  CHECK(lines_of("input x f32 64, 64; a = matmul x x; b = matmul x x; c = add a b; y = softmax c;")
            .back() == Lines{"y = softmax(c)"});
  CHECK(lines_of("input x f32 8, 64; weight g f32 64; y = layer_norm x g g | `eps`: 0.5;")[0] ==
        Lines{"y = layer_norm(x, g, g)"});
  CHECK(lines_of("input x f32 512, 64; weight w f32 64, 64; p = softmax x; y = matmul p w;",
                 {.dtype = DType::f16, .quantize = Code::int8})[0] ==
        Lines{"p = softmax(x)", "y.input = scale(p, w.depth_scales)"});
  // Both pairs would be called "layer_layer".
  const auto merged = lines_of(
      "input x f32 64, 64; input z f32 64, 64; weight u f32 64, 64; weight v f32 64, 64;"
      "layer_1 = matmul x u; layer_2 = matmul x v; layer_3 = matmul z u; layer_4 = matmul z v;"
      "output layer_1; output layer_2; output layer_3; output layer_4;");
  REQUIRE(merged.size() == 2);
  CHECK(merged[1] == Lines{"layer_3 = matmul(z, u)", "layer_4 = matmul(z, v)"});
}

TEST_CASE("a kernel says what a pass did to its nodes") {
  const Plan plan = compile(model("models/gpt2.json", {{"n_layer", "2"}}), {}).plan;
  const Program& program = plan.programs[select_call(plan, Role::prefill, {}).program];
  for (const auto& [launch, words] : {std::pair("h.0.ln_1", "folded into the next weights"),
                                      {"h.0.attn.out", "stores the norm's input / 16"},
                                      {"h.0.mlp.up", "ends the norm"},
                                      {"h.1.attn.mix", "only the last tokens"}}) {
    CHECK(contains(launch_named(program, launch).notes.at(0), words));
  }
  CHECK_FALSE(contains(launch_named(program, "h.0.attn.mix").notes.at(0), "only the last"));
}

TEST_CASE("each boundary has the reason that fusion stopped there") {
  struct Case {
    std::string statements;
    std::string reason;
    std::set<std::string> disabled;
  };
  const std::string f16 = "input x f16 512, 512; weight w f16 512, 512;";
  const std::string f32 = "input x f32 96, 96; input w f32 96, 96;";
  const std::string one_row = "input x f32 1, 512; weight w f32 512, 512;";
  const std::vector<Case> cases = {
      {f32 + "a = sin x; y = cos a;", "Fusion is disabled", {"fuse"}},
      {f32 + "a = sin x; y = matmul w w; output a; output y;", "always starts a kernel"},
      {f16 + "a = matmul x w; y = matmul a w;",
       R"(axis of "a", which the matmul "a" makes a tile at a time)"},
      {f16 + "a = sin x; y = matmul a w;",
       R"(Tensor cores take their tiles straight from memory, so "a")"},
      {f32 + "a = softmax x; y = matmul w a;", R"("a" is computed once and stored)"},
      {f32 + "a = neg x; y = matmul a w;", R"("a" is computed once and stored)", {"recompute"}},
      {f32 + "a = neg x; y = matmul a w; output a; output y;", R"("a" must be stored anyway)"},
      // The matmul's epilogue takes the norm's squares, but a node is never its own reason.
      {one_row + "weight g f32 64; a = matmul x w; h = reshape a | `shape`: [8, 64]; "
                 "y = rms_norm h g | `eps`: 1e-5;",
       R"(It needs "a" for a reduction)"},
      {one_row + "a = softmax x; y = matmul a w; output a; output y;",
       R"("a" is needed elsewhere too)"},
      {"input x f16 99, 64; input w f16 99, 64; k = sin w; t = transpose k; s = matmul x t; p = "
       "softmax s; y = matmul p w;",
       R"(as it walks the keys, so "k" is stored)"},
      {f16 + "a = matmul x w; y = softmax a;",
       R"(but the matmul "a" ends a few columns at a time)"},
      {f32 + "a = softmax x; y = softmax a | `axis`: 0;",
       R"(reduces axis 0, but the kernel that makes "a" reduces axis 1)"},
      {f32 + "a = reduce_sum x; y = reduce_max a;", R"(makes "a" runs over [96, 96])"},
      {f32 + "a = softmax x; t = transpose a; y = softmax t;", R"(It reads "a" at other places)"},
      {f32 + "a = reduce_sum x; y = reduce_sum w | `axis`: 0; output a; output y;",
       "needs nothing from an earlier kernel"},
      {f32 + "a = softmax x; t = transpose a; y = add a t;",
       R"("y" is an output, and reads "a" at other places)"},
  };
  for (const Case& each : cases) {
    const std::vector<Launch> launches = launches_of(each.statements, {.disabled = each.disabled});
    const std::string& boundary = launches.back().boundary;
    INFO(each.statements, " gives: ", boundary);
    CHECK(launches.front().boundary.empty());
    CHECK(contains(boundary, each.reason));
  }
}

TEST_CASE("an attention's flops are those of the pairs in its band") {
  const auto flops_of = [](const Settings& settings, const CompileOptions& options = {}) {
    const Plan plan = compile(model("examples/attention.json", settings), options).plan;
    const Selection call = select_call(plan, std::nullopt, {{"batch", 1}, {"tokens", 100}});
    return evaluate(plan.programs[call.program].launches.at(0).flops, call.sizes) / (12 * 4 * 64);
  };
  CHECK(flops_of({}) == 100 * 101 / 2);
  CHECK(flops_of({{"window", "10"}}) == 10 * 11 / 2 + 90 * 10);
  CHECK(flops_of({{"window", "-5"}}) == 0);
  CHECK(flops_of({{"window", "1000"}}) == 100 * 101 / 2);
  CHECK(flops_of({}, {.disabled = {"bands"}}) >= 100 * 100);
}

TEST_CASE("recomputing and vectors can be turned off") {
  const std::string scaled = "input x f32 96, 96; a = neg x; y = matmul a x;";
  CHECK(launches_of(scaled).size() == 1);
  CHECK(launches_of(scaled, {.disabled = {"recompute"}}).size() == 2);
  for (const char* statements :
       {"input x f32 4096, 64; y = sin x;", "input x f32 8, 64; y = softmax x;"}) {
    const auto width_of = [&](const CompileOptions& options) {
      return compile(graph_of(statements), options).kernels.at(0).functions.at(0).width;
    };
    CHECK(width_of({}) == 4);
    CHECK(width_of({.disabled = {"vectorise"}}) == 1);
  }
}

TEST_CASE("every pass that prints is observed, in the order of the list") {
  std::vector<std::string> listed;
  for (const PassInfo& pass : pass_list()) {
    if (pass.prints) listed.emplace_back(pass.name);
  }
  std::map<std::string, size_t> place_in;
  std::set<std::string> seen;
  compile(small_gpt2(),
          {.observe = [&](std::string_view pass, const std::string& subject, const auto& print) {
            const size_t place = std::ranges::find(listed, pass) - listed.begin();
            CHECK(place >= std::exchange(place_in[subject], place));
            CHECK_FALSE(print().empty());
            seen.emplace(pass);
          }});
  // These need a task, a scatter, FP8 or a graph that is no language model.
  seen.insert({"unpad", "narrow_residuals", "scatters", "fp8_products", "stack", "thin_matmuls"});
  CHECK(seen == std::set(listed.begin(), listed.end()));
}

TEST_CASE("leaving the score program out renames no kernel") {
  const Plan with = compile(small_gpt2(), {}).plan;
  const Plan without = compile(small_gpt2(), {.scores = false}).plan;
  REQUIRE(without.kernels.size() < with.kernels.size());
  for (size_t i = 0; i < without.kernels.size(); ++i)
    CHECK(without.kernels[i].name == with.kernels[i].name);
}

TEST_CASE("a compilation for one call has only that call's program, as the whole plan has it") {
  const Compilation whole = compile(small_gpt2(), {});
  for (const Role role : {Role::prefill, Role::decode, Role::forward, Role::score}) {
    const Compilation part = compile(small_gpt2(), {.only = CallChoice{role}});
    REQUIRE(part.call.has_value());
    const Selection picked = select_call(part.plan, role, part.call.value_or(CallChoice{}).dims);
    const Selection expected = select_call(whole.plan, role, {});
    CHECK(part.plan.programs.size() == (role == Role::decode ? 2 : 1));
    CHECK(picked.sizes == expected.sizes);
    CHECK(to_string(part.plan.programs[picked.program]) ==
          to_string(whole.plan.programs[expected.program]));
  }
}

}  // namespace
}  // namespace tinyfuse::testing
