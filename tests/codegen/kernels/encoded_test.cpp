// Each matmul template on weights that are stored in 8 or 4 bits.
#include "engine/inspect/check_calls.h"
#include "engine/load/build.h"
#include "engine/tune/check_launches.h"
#include "ir/plan/plan_json.h"
#include "tests/codegen/kernels/beside_oracle.h"
#include "tests/stored_codes.h"

namespace tinyfuse::testing {
namespace {

struct Case {
  StoredEncoding encoding;
  DType dtype;
  int rows;
  int depth;
  std::string tile = {};
  int columns = 200;  // which fill no tile
};

// Gives the matmul's template.
std::string check_encoded(Tier tier, const Case& each) {
  CAPTURE(each.tile);
  CAPTURE(each.depth);
  const Gpu gpu = require_gpu();
  const Graph graph =
      read(graph_text(input("x", fmt::format("{}, {}", each.rows, each.depth)),
                      node("t", "transpose", "`w`") + ", " + node("y", "matmul", "`x`, `t`"),
                      fmt::format("`weights`: {{{}}}",
                                  input("w", fmt::format("{}, {}", each.columns, each.depth)))));
  Tensors leaves = random_inputs(graph, {});
  leaves["w"] = Tensor::zeros(DType::f32, {each.columns, each.depth});
  CompileOptions options{
      .target = {gpu.capability, tier}, .dtype = each.dtype, .encodings = {{"w", each.encoding}}};
  store_as_codes(leaves, options.encodings);
  if (!each.tile.empty()) add_tile_setting(options.tiles.by_hand, each.tile);
  const LeafSource load = [&](const Node& leaf) { return leaves.at(leaf.name); };
  const Tensor expected = evaluate(graph, {}, load).at("y");
  leaves.erase("w");  // so that only its codes can be read
  std::set<std::string> reached;
  const Difference difference = compare(
      load_on(gpu, graph, options, load, &reached).run({{"x", leaves.at("x")}}).at("y"), expected);
  CHECK_MESSAGE(difference.error <= fuzz::tolerance_of(each.dtype), difference.description);
  return *reached.lower_bound("matmul");
}

const StoredEncoding kInt4{Code::int4, 128, true};
const StoredEncoding kInt8{Code::int8, 48, true};
const StoredEncoding kFp8{Code::fp8, 128};

TEST_CASE("a few rows by an encoded weight") {
  const Tier tier = std::min(targets_of(require_gpu())[0].tier, Tier::mma);
  for (const Case& each : {Case{kInt4, DType::f16, 1, 1184},
                           {{Code::int4, 96}, DType::bf16, 7, 96},
                           {kInt8, DType::bf16, 3, 112},
                           {kInt4, DType::f16, 5, 128, "", 6600},  // A block takes several sets.
                           {kFp8, DType::f16, 20, 272}})
    CHECK(check_encoded(tier, each).starts_with("matmul_few_rows"));
  CHECK(check_encoded(Tier::plain, {kInt4, DType::f32, 2, 160}) == "matmul_few_rows");
}

TEST_CASE("plain threads decode a weight, also in parts of its depth") {
  for (const Case& each : {Case{kInt4, DType::f16, 70, 1184},
                           {kFp8, DType::f32, 70, 144},
                           {kInt8, DType::f32, 70, 96}})
    CHECK(check_encoded(Tier::plain, each) == "matmul_plain");
}

TEST_CASE("mma tiles decode a weight") {
  if (require_gpu().capability < 80) return;
  for (const Case& each :
       {Case{kInt4, DType::bf16, 300, 352, "128x64"}, {kInt8, DType::f16, 300, 336, "64x64"}})
    CHECK(check_encoded(Tier::mma, each) == "matmul_mma");
}

TEST_CASE("the warps of a thin tile share out the depth of an encoded weight") {
  if (require_gpu().capability < 80) return;
  CHECK(check_encoded(Tier::mma, {kInt4, DType::f16, 27, 7200, "32x64", 136}) == "matmul_mma");
  if (!is_hopper()) return;
  for (const Case& each : {Case{{Code::int8, 9000}, DType::f16, 50, 6656, "64x32,split=2"},
                           {kInt4, DType::bf16, 27, 7200, "32x128", 136},
                           {kFp8, DType::f16, 13, 7184, "16x64", 800}})
    CHECK(check_encoded(Tier::wgmma, each) == "matmul_thin_encoded");
}

TEST_CASE("wgmma tiles decode a weight, with more steps than stages and more tiles than blocks") {
  if (!is_hopper()) return;
  for (const Case& each : {Case{kInt4, DType::f16, 300, 1056, "128x96,ping-pong"},
                           {kFp8, DType::bf16, 300, 768, "256x64,split=2"}})
    CHECK(check_encoded(Tier::wgmma, each) == "matmul_encoded");
}

TEST_CASE("many rows are multiplied in FP8, and a norm's kernel rounds them") {
  const Gpu gpu = require_gpu();
  if (gpu.capability < 89) return;
  const Graph graph = read(graph_text(
      input("x", "`rows`, 512"),
      node("n", "rms_norm", "`x`, `gain`", "`eps`: 1e-5") + ", " + node("h", "matmul", "`n`, `w`") +
          ", " + node("a", "relu", "`h`") + ", " + node("y", "matmul", "`a`, `v`"),
      fmt::format("`symbols`: {{`rows`: {{`min`: 257, `max`: 300}}}}, `weights`: {{{}, {}, {}}}",
                  input("gain", "512"), input("w", "512, 96"), input("v", "96, 200"))));
  const Bindings sizes = {{"rows", 259}, {kMultiprocessors, gpu.multiprocessors}};
  Tensors leaves = random_inputs(graph, sizes);
  const Tensors inputs = leaves;
  for (const NodeId id : nodes_of(graph, Op::weight))
    leaves[graph[id].name] = random_weight(graph, id);
  const LeafSource load = [&](const Node& leaf) { return leaves.at(leaf.name); };
  for (const int capability : {89, 90}) {
    if (capability == 90 && !is_hopper()) continue;
    CompileOptions options{.target = make_target(std::to_string(capability)),
                           .dtype = DType::f16,
                           .quantize = Code::fp8};
    add_tile_setting(options.tiles.by_hand, "h=split=2");
    Compilation compiled = compile(graph, options);
    compiled.plan.target.capability = gpu.capability;  // which has all that sm_89 has
    CHECK(std::ranges::count_if(compiled.kernels, [](const Kernel& kernel) {
            return contains(kernel.schedule, "in FP8");
          }) == 1);
    compiled.plan = plan_from_json(plan_to_json(compiled.plan)).value();
    print_kernels(compiled.plan, compiled.kernels);
    const Selection call = select_forward(compiled.plan, sizes);
    CHECK(compiled.plan.programs[call.program].launches.size() == 4);
    const auto loaded =
        std::make_shared<LoadedPlan>(compiled.plan, gpu, Preload{kEveryRole},
                                     prepare_weights(compiled.plan, {load}), build_cubins);
    CHECK(check_launches(loaded, call, compiled.graphs[call.program], inputs, load) < 4e-3);
    CHECK(compare(GpuInstance(loaded).run(inputs).at("y"), evaluate(graph, sizes, load).at("y"))
              .error < 0.08);
  }
}

TEST_CASE("the persistent kernel finds the scales of each part of a deep weight") {
  const Gpu gpu = require_gpu();
  if (gpu.capability < 80) return;
  const Options options{.max_batch = 8,
                        .max_context = 64,
                        .settings = {{"num_hidden_layers", "1"},
                                     {"hidden_size", "64"},
                                     {"intermediate_size", "3328"},
                                     {"num_attention_heads", "2"},
                                     {"num_key_value_heads", "1"},
                                     {"vocab_size", "50"}}};
  const Source source = resolve_source(TINYFUSE_SOURCE_DIR "/models/llama.json", options);
  CompileOptions chosen = compile_options(source, options, gpu);
  Tensors weights;
  for (const NodeId id : nodes_of(source.graph(), Op::weight)) {
    const std::string& name = source.graph()[id].name;
    weights[name] = random_weight(source.graph(), id);
    if (name.ends_with("proj.weight")) chosen.encodings[name] = {Code::int4, 32, true};
    if (name.ends_with("o_proj.weight")) chosen.encodings[name].order = "order";
  }
  store_as_codes(weights, chosen.encodings);
  const LeafSource load = [&](const Node& leaf) { return weights.at(leaf.name); };
  Compilation compiled = compile(source.graph(), chosen);
  print_kernels(compiled.plan, compiled.kernels);
  const Plan& plan = compiled.plan;
  const auto program =
      std::ranges::find(plan.programs, "persistent decode to batch 8", &Program::name);
  REQUIRE(program != plan.programs.end());
  CHECK(std::ranges::count(program->buffers, "partials", &Buffer::name) > 0);
  const auto index = static_cast<int>(program - plan.programs.begin());
  Selection call = sizes_for(plan, index, {{"batch", 7}}, gpu).value();
  const Tensors inputs = varied_step_inputs(plan, call, Tensor::zeros(DType::i32, {7, 1}));
  const auto loaded = std::make_shared<LoadedPlan>(plan, gpu, Preload{kEveryRole},
                                                   prepare_weights(plan, {load}), build_cubins);
  CHECK(check_launches(loaded, call, compiled.graphs[index], inputs, load) < 4e-3);
}

}  // namespace
}  // namespace tinyfuse::testing
