// A plan comes back from its JSON whole, and damaged JSON gives an Error.
#include "ir/plan_json.h"

#include <cmath>

#include "ir/builder.h"
#include "tests/reader/reading.h"

namespace tinyfuse::testing {
namespace {

Plan example_plan() {
  const Size tokens = Size::symbol("tokens", 1, 1024);
  Builder builder;
  const NodeId w = builder.leaf(Op::weight, "w \"é\"\n", {DType::f32, {4, 6}});
  const NodeId moved = builder.reshape(builder.transpose(w, {1, 0}), {3, 1, 8});
  for (const double value : {-HUGE_VAL, std::nan(""), -0.0, 0.1}) {
    builder.constant(value, {DType::f32, {}});
  }
  builder.constant(INT64_MAX, {DType::i64, {}});
  const NodeId squares = builder.pointwise(Pointwise::mul, {moved, moved});
  builder.graph.outputs = {{"prepared", builder.reduce(Reduction::max, squares, 2)}};

  Plan plan{.target = {86, Tier::mma}, .dtype = DType::bf16};
  plan.inputs = {{"ids", {DType::i32, {1, tokens}}}};
  plan.requirements = {{-mod(tokens, 2), "even"}};
  plan.language_model = LanguageModel{"ids", 50257, 1024, 8, "obstacle"};
  plan.weights = builder.graph;
  plan.kernels = {{"up", "matmul", "128 x 128", Tier::mma, 256, 4096}};
  plan.notes = {"a note"};
  const Launch launch{.arguments = {BufferArgument{0}, SizeArgument{tokens, true},
                                    TensorMapArgument{0, {64, tokens}, {128}, {64, 8}}},
                      .blocks = min(ceil_div(tokens, 128), Size::symbol(kMultiprocessors, 1, 512)),
                      .writes = {0},
                      .name = "h.0.up",
                      .ops = {"matmul"},
                      .bytes = 2 * tokens,
                      .flops = tokens * tokens};
  const Buffer buffer{"x", Storage::arena, {DType::f16, {tokens, 64}}, 256 * tokens};
  plan.programs = {
      {"long", Role::prefill, {tokens - 9}, {{"tokens", 512}}, {buffer}, {launch}, 512 * tokens},
      {"short", Role::decode, {}, {}, {}, {}, Size::symbol("tokens", 1, 8)}};
  return plan;
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

TEST_CASE("a plan survives its JSON") {
  const Plan plan = example_plan();
  const Plan loaded = plan_from_json(plan_to_json(plan));
  CHECK(plan_to_json(loaded) == plan_to_json(plan));
  CHECK(to_string(loaded.weights) == to_string(plan.weights));
  for (NodeId id = 0; id < plan.weights.size(); ++id) {
    CHECK(loaded.weights[id].map == plan.weights[id].map);
    CHECK(to_string(loaded.weights[id].value) == to_string(plan.weights[id].value));
  }
  CHECK(loaded.target == plan.target);
  CHECK(loaded.dtype == DType::bf16);
  CHECK(range_of(loaded.inputs[0].type.shape[1]).max == 1024);
  CHECK(range_of(loaded.programs[1].arena_bytes).max == 8);
  const Launch& launch = loaded.programs[0].launches[0];
  CHECK(launch.blocks == plan.programs[0].launches[0].blocks);
  CHECK(std::get<SizeArgument>(launch.arguments[1]).wide);
  CHECK(std::get<TensorMapArgument>(launch.arguments[2]).box == std::vector{64, 8});
}

TEST_CASE("a damaged or newer plan is refused") {
  const std::string text = plan_to_json(example_plan());
  const std::vector<std::vector<std::string>> cases = {
      {"\"format\": 1", "\"format\": 2", "newer"},
      {"\"kernel\": 0", "\"kernel\": 1", "no kernel 1"},
      {"\"buffer\": 0", "\"buffer\": -1", "no buffer -1"},
      {"\"box\": [64, 8]", "\"box\": [64]", "do not agree"},
      {"\"inputs\": [0]", "\"inputs\": [99]", "later node"},
      {"\"axis\": 2", "\"axis\": 7", "cannot make"},
      {"\"prefill\"", "\"other\"", "role: \"other\" is unknown"},
      {"512 * tokens", "512 * rows", "rows has no bounds"},
  };
  for (const auto& c : cases)
    check_error([&] { plan_from_json(replaced(text, c[0], c[1])); }, c[2]);
  for (size_t end = 0; end + 2 < text.size(); end += 37) {
    check_error([&] { plan_from_json(text.substr(0, end)); }, "damaged");
  }
}

}  // namespace
}  // namespace tinyfuse::testing
