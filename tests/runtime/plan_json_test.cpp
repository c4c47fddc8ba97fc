// A plan comes back from its JSON whole, and damaged JSON gives an Error.
#include "ir/plan/plan_json.h"

#include <algorithm>

#include "tests/runtime/example_plan.h"
#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

TEST_CASE("a plan survives its JSON") {
  const Plan plan = example_plan();
  const Plan loaded = plan_from_json(plan_to_json(plan)).value();
  CHECK(plan_to_json(loaded) == plan_to_json(plan));
  CHECK(to_string(loaded.weights) == to_string(plan.weights));
  for (NodeId id = 0; id < plan.weights.size(); ++id) {
    CHECK(loaded.weights[id].map == plan.weights[id].map);
    CHECK(to_string(loaded.weights[id].value) == to_string(plan.weights[id].value));
  }
  CHECK(loaded.target == plan.target);
  CHECK(loaded.dtype == DType::bf16);
  CHECK(range_of(loaded.inputs[0].type.shape[1]).max == 16);
  CHECK(range_of(loaded.programs[1].arena_bytes).max == 8);
  const Launch& launch = loaded.programs[0].launches[0];
  CHECK(launch.blocks == plan.programs[0].launches[0].blocks);
  CHECK(std::get<SizeArgument>(launch.arguments[1]).wide);
  CHECK(std::get<TensorMapArgument>(launch.arguments[2]).box == std::vector{64, 8});
}

TEST_CASE("a plan of another layout is not read, but its work on weights is") {
  const Plan plan = example_plan();
  const std::string text = replaced(plan_to_json(plan), "\"layout\"", "\"other\"");
  CHECK_FALSE(plan_from_json(text).has_value());
  CHECK(to_string(weights_from_json(text)) == to_string(plan.weights));
}

TEST_CASE("a damaged or newer plan is refused") {
  const std::string text = plan_to_json(example_plan());
  const std::vector<std::vector<std::string>> cases = {
      {R"("format": 1)", R"("format": 2)", "newer"},
      {R"("kernel": 0)", R"("kernel": 2)", "no kernel 2"},
      {R"("buffer": 0)", R"("buffer": -1)", "no buffer -1"},
      {R"("box": [64, 8])", R"("box": [64])", "do not agree"},
      {R"("inputs": [0])", R"("inputs": [99])", "later node"},
      {R"("axis": 2)", R"("axis": 7)", "cannot make"},
      {R"("role": "prefill")", R"("role": "other")", R"(role: "other" is unknown)"},
      {"512 * tokens", "512 * rows", "rows has no bounds"},
  };
  for (const auto& c : cases) {
    const std::string message = error_of([&] { plan_from_json(replaced(text, c[0], c[1])); });
    CHECK_MESSAGE(contains(message, c[2]), message);
  }
  for (size_t end = 0; end + 2 < text.size(); end += 37)
    CHECK(contains(error_of([&] { plan_from_json(text.substr(0, end)); }), "damaged"));
}

TEST_CASE("a size that is short to write and slow to simplify is refused") {
  std::string sum = "tokens";
  for (int k = 2; k < 16; ++k) sum += fmt::format(" + tokens // {}", k);
  std::string size = fmt::format("({0}) * ({0}) * ({0})", sum);
  for (int k = 0; k < 2000; ++k) size += "+1";
  const std::string text = replaced(plan_to_json(example_plan()), "512 * tokens", size);
  CHECK(contains(error_of([&] { plan_from_json(text); }), "more than the limit"));
}

TEST_CASE("a plan that would lead the host astray is refused") {
  Plan plan = example_plan();
  const auto check_refused = [&](const std::string& part) {
    const std::string message = error_of([&] { plan_from_json(plan_to_json(plan)); });
    CHECK_MESSAGE(contains(message, part), message);
    plan = example_plan();
  };
  const auto first = [&](Op op) -> Node& {
    return plan.weights.nodes[nodes_of(plan.weights, op).front()];
  };
  plan.programs[3].buffers.push_back(plan.programs[1].buffers[0]);
  check_refused("a step has no output \"$next\"");
  plan.programs[1].buffers[0].name = step::kLogprob;
  check_refused("a step has no output \"logprob\"");
  plan.programs[0].buffers[1].name =
      std::ranges::find(step_inputs(), true, &StepInput::is_for_window)->name;
  check_refused("a step has no input");
  first(Op::gather).map[0] = 3;
  check_refused("two positions along axis 0");
  first(Op::gather).map[1] = first(Op::gather).map[1] * kUnbounded;
  check_refused("its map is out of range");
  first(Op::constant).type.shape = {kLargestSize, kLargestSize};
  check_refused("its shape is out of range");
  first(Op::constant).type.shape = Shape(1000, 1);
  check_refused("1000 axes");
  first(Op::weight).op = Op::input;
  check_refused("has no input");
  plan.weights.outputs.push_back({"largest", 0});
  check_refused(R"(it makes "largest" twice)");
  plan.language_model.value().capacity = INT64_MAX;
  check_refused("its sizes are out of range");
  plan.inputs.clear();
  check_refused("one matrix of ids");
  plan.programs[0].buffers[1].name = "other";
  check_refused(R"(a step has no input "other")");
  plan.programs[0].buffers[2].type.shape = {4, 1};
  check_refused(R"(no "largest" of type f32[4, 1])");
  plan.programs[1].launches.clear();
  check_refused("that schedule");
  plan.programs[1].launches[0].stages[0].arguments = plan.programs[0].launches[0].arguments;
  check_refused("no tensor map");
  plan.programs[2].buffers[1].type.shape[2] = 9;
  check_refused("no logits");
  plan.language_model.value().max_pages = -1;
  check_refused("its pages are out of range");
  plan.language_model.value().cache_obstacle = "so that scoring is no step";
  plan.programs[3].buffers[1].type.shape[1] = 0;
  check_refused(R"(no "logprob")");
}

}  // namespace
}  // namespace tinyfuse::testing
