// What the compiler makes of a decode step: its two schedules, and its choice between them.
#include <algorithm>

#include "codegen/cuda.h"
#include "ir/plan/plan_json.h"
#include "ir/plan/select_program.h"
#include "ir/read/read_graph.h"
#include "passes/graph/graph_passes.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

const Program& step_of(const Plan& plan, int64_t batch = 1) {
  return plan.programs[select_step(plan, Role::decode, {{step::kBatch, batch}}).program];
}

int count_stages(const Plan& plan, const std::string& kind) {
  const Launch& launch = step_of(plan).launches.at(0);
  return static_cast<int>(std::ranges::count_if(launch.stages, [&](const Launch& stage) {
    return plan.kernels[launch.kernel].bodies[stage.kernel].kind == kind;
  }));
}

TEST_CASE("a step is one launch, whose code does not grow with the layers") {
  const auto lines_of = [](int layers) {
    Compilation compiled = compile(small_gpt2({{"n_layer", std::to_string(layers)}}), {});
    print_kernels(compiled.plan, compiled.kernels);
    const Program& step = step_of(compiled.plan);
    REQUIRE(step.launches.size() == 1);
    CHECK(count_stages(compiled.plan, "matmul") == 4 * layers + 1);
    CHECK(count_stages(compiled.plan, "barrier") == 1);
    return std::ranges::count(compiled.plan.kernels[step.launches[0].kernel].source, '\n');
  };
  CHECK(lines_of(3) == lines_of(30));
}

// The stages or launches that a further layer adds to each program.
std::map<std::string, size_t> parts_of_a_layer(const std::string& file, Settings settings) {
  std::map<std::string, size_t> parts;
  for (const int layers : {2, 3}) {
    settings["num_hidden_layers"] = std::to_string(layers);
    const Graph graph = read_graph({file, source_file("models/" + file), "", settings}).graph;
    for (const Program& program :
         compile(graph, {.max_batch = 2, .max_context = 128}).plan.programs) {
      const size_t count = std::max(program.launches.size(), program.launches[0].stages.size());
      parts[program.name] = count - parts[program.name];
    }
  }
  return parts;
}

TEST_CASE("norms on heads and after projections take no stage or launch") {
  struct Family {
    std::string file;
    Settings settings;
    size_t in_decode;
    size_t in_prefill = 7;
  };
  const Family families[] = {
      {"llama.json", {{"model_type", "qwen3"}, {"num_key_value_heads", "2"}}, 5},
      {"llama.json", {{"model_type", "qwen3"}, {"num_key_value_heads", "4"}}, 5},
      {"gemma3.json", {{"num_key_value_heads", "1"}}, 5},
      // Positions that turn part of a head cannot join the projection's epilogue.
      {"phi3.json", {{"num_key_value_heads", "2"}, {"partial_rotary_factor", "0.75"}}, 5, 8},
      // A norm over all the heads is no one block's work.
      {"olmo2.json", {}, 6, 8},
      {"olmo2.json", {{"num_key_value_heads", "2"}}, 6, 8}};
  for (Family family : families) {
    family.settings.insert({{"hidden_size", "768"},
                            {"intermediate_size", "1024"},
                            {"num_attention_heads", "4"},
                            {"head_dim", "128"},
                            {"vocab_size", "512"}});
    INFO(family.file);
    const auto parts = parts_of_a_layer(family.file, family.settings);
    for (const char* step : {"decode", "persistent decode", "persistent decode to batch 2"})
      CHECK(parts.at(step) == family.in_decode);
    for (const char* step : {"prefill", "packed prefill"})
      CHECK(parts.at(step) <= family.in_prefill);
  }
}

TEST_CASE("each card from sm_80 on has the kernel, with the instructions that it has") {
  struct Case {
    Target target;
    bool has_bulk_copies;
  };
  for (const auto& [target, has_bulk_copies] :
       {Case{make_target("sm_80"), false}, Case{make_target("sm_89"), false},
        Case{make_target("sm_90", Tier::mma), false}, Case{make_target("sm_120"), true}}) {
    const Compilation compiled = compile(small_gpt2(), {.target = target});
    REQUIRE(step_of(compiled.plan).schedule == DecodeMode::persistent);
    const Kernel& whole = compiled.kernels[step_of(compiled.plan).launches[0].kernel];
    CHECK(whole.constant<bool>("kBulkCopies") == has_bulk_copies);
    CHECK(target.dependent_launch() == has_bulk_copies);
    CHECK(whole.shared_bytes <= 99 * 1024);
  }
}

TEST_CASE("with both projections split, a norm stores the residual and its work does not grow") {
  const Settings settings = {{"num_hidden_layers", "6"},    {"hidden_size", "1024"},
                             {"intermediate_size", "3072"}, {"num_attention_heads", "16"},
                             {"head_dim", "128"},           {"vocab_size", "512"}};
  const Graph graph = read_graph({"llama", source_file("models/llama.json"), "", settings}).graph;
  const Plan plan = compile(graph, {.max_batch = 32, .max_context = 128}).plan;
  int split = 0;
  for (const Launch& launch : step_of(plan, 32).launches) {
    const KernelCode& kernel = plan.kernels[launch.kernel];
    split += kernel.kind == "matmul" && contains(kernel.schedule, "split") ? 1 : 0;
    if (kernel.kind == "rows") CHECK(buffers_of(launch).size() <= 6);
  }
  CHECK(split == 12);
}

TEST_CASE("no two exchanged values share a word") {
  const Plan plan = compile(small_gpt2(), {.max_batch = 8}).plan;
  const Program& step = step_of(plan, 8);
  int64_t end = kBufferAlignment;
  for (const Buffer& buffer : step.buffers) {
    if (buffer.storage != Storage::exchange) continue;
    CHECK(evaluate(buffer.offset, step.typical) >= end);
    end = evaluate(buffer.offset + element_count(buffer.type.shape) * (8 / buffer.per_word),
                   step.typical);
  }
  CHECK(end > kBufferAlignment);
  CHECK(end <= evaluate(step.exchange_bytes, step.typical));
}

TEST_CASE("a plan keeps both schedules, in its JSON too, and says why it prefers one") {
  Plan plan = plan_from_json(plan_to_json(compile(small_gpt2(), {.max_batch = 9}).plan)).value();
  CHECK(step_of(plan).schedule == DecodeMode::persistent);
  CHECK(count_stages(plan, "sample") == 1);
  CHECK(contains(step_of(plan).reason, "predicted"));
  CHECK(step_of(plan, 8).schedule == DecodeMode::persistent);
  set_schedule(plan, DecodeMode::launches);
  CHECK(step_of(plan, 8).schedule == DecodeMode::launches);
  set_schedule(plan, DecodeMode::persistent);
  CHECK(step_of(plan, 9).schedule == DecodeMode::launches);
  CHECK(contains(step_of(plan, 9).reason, "at most 8 rows"));
}

TEST_CASE("launches are preferred where stages would be slow") {
  // In f32, a depth that is no multiple of 8 takes the plain matmul, which polls badly.
  const Graph graph = small_gpt2({{"n_inner", "3001"}});
  CompileOptions options{.dtype = DType::f32};
  CHECK(step_of(compile(graph, options).plan).schedule == DecodeMode::launches);
  options.schedule = DecodeMode::persistent;
  CHECK(step_of(compile(graph, options).plan).schedule == DecodeMode::persistent);
}

TEST_CASE("a persistent kernel that cannot be had is refused with the reason") {
  const auto refusal = [](const Graph& graph, CompileOptions options) {
    options.schedule = DecodeMode::persistent;
    return error_of([&] { compile(graph, options); });
  };
  CHECK(contains(refusal(small_gpt2(), {.target = make_target("sm_75")}), "needs sm_80"));
  CHECK(contains(refusal(small_gpt2(), {.disabled = {"cache"}}), "no KV cache"));
  CHECK(contains(refusal(small_gpt2({{"n_inner", "110000"}}), {}), "shared memory"));
  CHECK(contains(refusal(graph_of("input x f32 8; y = sin x;"), {}), "language model"));
}

}  // namespace
}  // namespace tinyfuse::testing
