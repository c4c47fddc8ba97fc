// The host's side of generation, on a language model of one hand-written kernel.
#include "engine/run/gpu_instance.h"
#include "runtime/cuda/kernel_cache.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {
namespace {

using Ints = std::vector<int32_t>;

constexpr int64_t kCapacity = 12;
constexpr int64_t kVocabulary = 101;

// The next token is the sum of all before it. A step past the capacity faults, as does a large id.
constexpr const char* kStep = R"(
extern "C" __global__ void step(int* ids, int* slots, int* lengths, int* cache, int* sums, int* fault,
                                float* logits, int* next, long long* history, int tokens) {
  const int row = blockIdx.x;
  int* mine = cache + 12 * slots[row];
  for (int i = 0; i < tokens; ++i) {
    if (lengths[row] >= 12 || ids[row * tokens + i] > 100) *fault = 1;
    mine[lengths[row]++ % 12] = ids[row * tokens + i];
  }
  sums[row] = 0;
  for (int i = 0; i < lengths[row]; ++i) sums[row] = (sums[row] + mine[i % 12]) % 101;
  for (int i = 0; i < 101; ++i) logits[row * 101 + i] = i == sums[row];
  if (gridDim.x == 1) next[row] = sums[row];
  history[row * 13 + lengths[row] % 13] = sums[row];
})";

GpuInstance summing_model() {
  const Gpu gpu = require_gpu();
  Plan plan;
  plan.target = make_target(std::to_string(gpu.capability), Tier::plain);
  plan.language_model = {"ids", kVocabulary, kCapacity, 2};
  plan.kernels = {{.name = "step", .threads = 1, .source = kStep}};
  const Size tokens = Size::symbol(step::kTokens);
  Program program;
  program.buffers = {
      {step::kIds, Storage::input},     {step::kSlots, Storage::input},
      {step::kLengths, Storage::input}, {"cache", Storage::state, {DType::i32, {2, kCapacity}}},
      {"sums", Storage::arena},         {"fault", Storage::fault},
      {step::kLogits, Storage::output}, {step::kNext, Storage::output},
      {step::kHistory, Storage::output}};
  program.arena_bytes = 256 * tokens;
  Launch& launch = program.launches.emplace_back();
  for (int i = 0; i < program.buffers.size(); ++i) launch.arguments.emplace_back(BufferArgument{i});
  launch.arguments.emplace_back(SizeArgument{tokens, false});
  launch.blocks = Size::symbol(step::kBatch);
  for (const Role role : {Role::prefill, Role::decode}) {
    program.role = role;
    plan.programs.push_back(program);
  }
  return GpuInstance(std::make_shared<LoadedPlan>(plan, gpu, Preload(), nullptr, build_cubins));
}

std::pair<Ints, StopReason> generate(Instance& model, const Ints& prompt, int64_t count,
                                     size_t wanted = 99) {
  Ints tokens;
  const Continuation made = model.generate(prompt, count, {}, [&](const Token& token) {
    tokens.push_back(token.id);
    return tokens.size() < wanted;
  });
  return {tokens, made.stop_reason};
}

TEST_CASE("generation stops at its count, at the context limit or when asked") {
  GpuInstance model = summing_model();
  CHECK(generate(model, {1}, 4) == std::pair(Ints{1, 2, 4, 8}, StopReason::length));
  // This prompt moves the arena, under the decode step that was captured above.
  CHECK(generate(model, Ints(9, 1), 50) == std::pair(Ints{9, 18, 36}, StopReason::context));
  CHECK(generate(model, {2, 3}, 9, 2) == std::pair(Ints{5, 10}, StopReason::cancelled));
  CHECK(generate(model, Ints(kCapacity, 1), 1) == std::pair(Ints{}, StopReason::context));
  CHECK(generate(model, {3}, 11).first.size() == 11);
}

TEST_CASE("generation reads only what its cache lacks, and always the prompt's last token") {
  GpuInstance model = summing_model();
  const auto next_and_reused = [&](const Ints& prompt, size_t wanted) {
    Ints tokens;
    const auto keep = [&](const Token& token) {
      tokens.push_back(token.id);
      return tokens.size() < wanted;
    };
    const int64_t reused = model.generate(prompt, 5, {}, keep).reused_tokens;
    return std::pair<int, int>(tokens[0], reused);
  };
  CHECK(next_and_reused({1, 2, 3}, 3) == std::pair(6, 0));
  // The third new token was the last that the callback saw, so it does not count as read.
  CHECK(next_and_reused({1, 2, 3, 6, 12, 24, 1}, 1) == std::pair(49, 5));
  CHECK(next_and_reused({1, 2, 4, 5}, 1) == std::pair(12, 2));
  CHECK(next_and_reused({1, 2, 4, 5}, 1) == std::pair(12, 3));
  CHECK(next_and_reused({1}, 1) == std::pair(1, 0));
  model.append(make_ids(Ints{9, 9}, {1, 2}));
  CHECK(next_and_reused({1, 5}, 1) == std::pair(6, 0));
}

TEST_CASE("a fault gives no token, and neither it nor a callback that throws spoils the model") {
  GpuInstance model = summing_model();
  const TokenCallback refuse = [](const Token&) -> bool { fail("refused"); };
  CHECK(contains(error_of([&] { model.generate(Ints{1, 500}, 8, {}, refuse); }), "out of range"));
  CHECK(error_of([&] { model.generate(Ints{1, 2}, 8, {}, refuse); }) == "refused");
  CHECK(generate(model, {7, 1}, 2).first == Ints{8, 16});
}

TEST_CASE("append continues each row") {
  GpuInstance model = summing_model();
  const auto append = [&](const Ints& ids, int64_t batch) {
    const Tensor logits =
        model.append(make_ids(ids, {batch, static_cast<int64_t>(ids.size()) / batch}));
    Ints chosen;
    for (int64_t i = 0; i < logits.count(); ++i) {
      if (logits.as<float>()[i] == 1) chosen.push_back(static_cast<int32_t>(i % kVocabulary));
    }
    return chosen;
  };
  CHECK(append({1, 2, 10, 20}, 2) == Ints{3, 30});

  CHECK(append({4, 40}, 2) == Ints{7, 70});
  CHECK(contains(error_of([&] { append({1}, 1); }), "Reset"));
  CHECK(contains(error_of([&] { append(Ints(20, 1), 2); }), "13 tokens, but the context holds 12"));
  model.reset();
  CHECK(contains(error_of([&] { append({1, 2, 3}, 3); }), "max_batch"));
  CHECK(append({5}, 1) == Ints{5});
}

}  // namespace
}  // namespace tinyfuse::testing
