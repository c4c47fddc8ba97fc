// A small plan that has most of what plan.json can hold. No kernel stands behind it.
#pragma once

#include <cmath>

#include "ir/builder.h"
#include "ir/plan/step.h"

namespace tinyfuse::testing {

inline Graph example_weight_work() {
  Builder builder;
  const NodeId w = builder.leaf(Op::weight, "w \"é\"\n", {DType::f32, {4, 6}});
  const NodeId moved = builder.reshape(builder.transpose(w, {1, 0}), {3, 1, 8});
  for (const double value : {-HUGE_VAL, std::nan(""), -0.0, 0.1})
    builder.constant(value, {DType::f32, {}});
  builder.constant(INT64_MAX, {DType::i64, {}});
  const NodeId squares = builder.pointwise(Pointwise::mul, {moved, moved});
  const NodeId largest = builder.reduce(Reduction::max, squares, 2);

  Graph graph = builder.graph;
  const auto add = [&](Node node) {
    graph.nodes.push_back(std::move(node));
    return graph.size() - 1;
  };
  const Index at = identity_index({2, 6});
  const NodeId rows = add({.op = Op::index, .type = {DType::i32, {2, 6}}, .map = {3 * at[0]}});
  const NodeId picked = add({.op = Op::gather,
                             .type = {DType::f32, {2, 6}},
                             .inputs = {w, rows},
                             .map = {0, at[1]},
                             .axes = {0}});
  const NodeId square =
      add({.op = Op::concat, .type = {DType::f32, {6, 6}}, .inputs = {w, picked}});
  const NodeId product =
      add({.op = Op::matmul, .type = {DType::f32, {4, 6}}, .inputs = {w, square}});
  const NodeId rounded = add({.op = Op::cast, .type = {DType::f16, {4, 6}}, .inputs = {product}});
  graph.outputs = {{"largest", largest}, {"rounded", rounded}};
  return graph;
}

inline Plan example_plan() {
  const Size tokens = Size::symbol("tokens", 1, 16);
  const Size scored = Size::symbol(step::kScored, 1, 16);
  const Size multiprocessors = Size::symbol(kMultiprocessors, 1, 512);
  const TensorType ids{DType::i32, {1, tokens}};
  Plan plan{.target = {90, Tier::wgmma}, .dtype = DType::bf16};
  plan.inputs = {{"ids", ids}};
  plan.requirements = {{-mod(tokens, 2), "even"}};
  plan.language_model = LanguageModel{"ids", 10, 16, 1, ""};
  plan.weights = example_weight_work();
  plan.kernels = {{"up", "matmul", "128 x 128", Tier::mma, 256, 4096}, {"steps", "persistent"}};
  plan.kernels[1].bodies = {{"stage", "rows"}};
  plan.notes = {"a note"};

  const Buffer x{"x", Storage::arena, {DType::f16, {tokens, 64}}, 256 * tokens};
  const Launch up{.arguments = {BufferArgument{0}, SizeArgument{tokens, true},
                                TensorMapArgument{0, {64, tokens}, {128}, {64, 8}}},
                  .blocks = min(ceil_div(tokens, 4), multiprocessors),
                  .writes = {0},
                  .name = "h.0.up",
                  .ops = {"matmul"},
                  .bytes = 2 * tokens,
                  .flops = tokens * tokens};
  const Launch stage{.arguments = {BufferArgument{1}, SizeArgument{7, false}}};
  plan.programs = {{.name = "prefill",
                    .role = Role::prefill,
                    .conditions = {tokens - 2},
                    .typical = {{"tokens", 8}},
                    .buffers = {x,
                                {step::kIds, Storage::input, ids},
                                {"largest", Storage::weight, {DType::f32, {3, 1}}},
                                {"rounded", Storage::weight, {DType::f16, {4, 6}}},
                                {"keys", Storage::state, {DType::f16, {16, 8}}}},
                    .launches = {up},
                    .arena_bytes = 512 * tokens},
                   {.name = "decode",
                    .role = Role::decode,
                    .buffers = {{step::kNext, Storage::output, {DType::i32, {1}}},
                                {"passed", Storage::exchange, {DType::f16, {8}}, 256, -1, 2}},
                    .launches = {{.kernel = 1, .blocks = multiprocessors, .stages = {stage}}},
                    .arena_bytes = Size::symbol("tokens", 1, 8),
                    .exchange_bytes = 512,
                    .schedule = DecodeMode::persistent},
                   {.name = "forward",
                    .buffers = {{"ids", Storage::input, ids},
                                {step::kLogits, Storage::output, {DType::f32, {1, tokens, 10}}}}},
                   {.name = "score",
                    .role = Role::score,
                    .buffers = {{step::kTargets, Storage::input, {DType::i32, {scored}}},
                                {step::kLogprob, Storage::output, {DType::f32, {1, scored}}},
                                {step::kGreedy, Storage::output, {DType::boolean, {1, scored}}},
                                {step::kBest, Storage::output, {DType::i32, {1, scored}}},
                                {step::kBestLogprob, Storage::output, {DType::f32, {1, scored}}}}}};
  return plan;
}

}  // namespace tinyfuse::testing
