// A language model of one hand-written kernel, which is quick even on the simulator.
#pragma once

#include "engine/run/gpu_instance.h"
#include "runtime/cuda/kernel_cache.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {

inline constexpr int64_t kSummingVocabulary = 101;

// A slot of the cache holds the sum of the tokens up to its own. The next token is that sum, and
// its log-probability a hash of one slot in each page and of the seen tokens. An id over 100
// faults, and after the id 100 at position 0 the result is NaN.
inline constexpr const char* kSummingStep = R"(
extern "C" __global__ void step(int* ids, int* lengths, int* pages, int* sampling, int* offsets,
                                int* kept_offsets, int* cache, int* fault, bool* seen, int* next,
                                long long* history, float* logprob, bool* greedy, int role, int width) {
  const int row = blockIdx.x;
  const auto slot = [&](int at) -> int& { return cache[64 * pages[row * width + at / 64] + at % 64]; };
  const int first = role == 2 ? row : offsets[row];
  const int count = role == 2 ? 1 : offsets[row + 1] - first;
  const int kept = role == 3 ? kept_offsets[row + 1] - kept_offsets[row] : 1;
  int sum = 0;
  int hash = 0;
  for (int i = 0; i < count; ++i) {
    const int at = lengths[row] + i;
    if (ids[first + i] > 100) *fault = 1;
    sum = slot(at) = ((at > 0 ? slot(at - 1) : 0) + ids[first + i]) % 101;
    if (i < count - kept) continue;
    hash = 0;
    for (int earlier = at; earlier >= 0; earlier -= 64) hash = (hash * 31 + slot(earlier)) % 9973;
    if (role != 3) continue;
    logprob[kept_offsets[row] + i - count + kept] = -hash;
    greedy[kept_offsets[row] + i - count + kept] = sum % 2;
  }
  if (role == 3) return;
  if (sampling[8 * row + 3] != 0x3f800000) {
    for (int token = 0; token < 101; ++token) hash += seen[101 * row + token] * token;
    seen[101 * row + sum] = true;
  }
  const int position = lengths[row] + count;
  if (role == 2) lengths[row] = position;
  if (role == 2) next[row] = sum;
  const unsigned bits = slot(0) == 100 ? 0x7fc00000 : __float_as_uint(-1.0f * hash);
  history[row * 256 + position % 256] = static_cast<long long>(bits) << 32 | sum;
})";

inline GpuInstance summing_model(int64_t capacity, int64_t max_batch) {
  const Gpu gpu = require_gpu();
  Plan plan;
  plan.target = make_target(std::to_string(gpu.capability), Tier::plain);
  plan.language_model = {"ids",  kSummingVocabulary, capacity, max_batch, "", "", true, 256,
                         1 << 20};
  plan.kernels = {{.name = "step", .threads = 1, .source = kSummingStep}};
  const TensorType cache{DType::i32, {Size::symbol(step::kPoolPages), step::kPageTokens}};
  for (const Role role : {Role::prefill, Role::decode, Role::score}) {
    Program& program = plan.programs.emplace_back(Program{.role = role});
    const auto add = [&](const char* name, Storage storage, bool is_given = true) {
      program.buffers.push_back({name, is_given ? storage : Storage::arena, cache});
    };
    for (const char* name : {step::kIds, step::kLengths, step::kPages, step::kSampling})
      add(name, Storage::input);
    for (const char* name : {step::kOffsets, step::kKeptOffsets})
      add(name, Storage::input, role != Role::decode);
    add("cache", Storage::state);
    add("fault", Storage::fault);
    add(step::kSeen, Storage::input, samples(role));
    for (const char* name : {step::kNext, step::kHistory})
      add(name, Storage::output, samples(role));
    for (const char* name : {step::kLogprob, step::kGreedy})
      add(name, Storage::output, !samples(role));
    program.arena_bytes = 256 * Size::symbol(step::kPacked);
    Launch& launch = program.launches.emplace_back();
    for (int i = 0; i < program.buffers.size(); ++i)
      launch.arguments.emplace_back(BufferArgument{i});
    launch.arguments.emplace_back(SizeArgument{static_cast<int>(role), false});
    launch.arguments.emplace_back(
        SizeArgument{ceil_div(Size::symbol(step::kContext), step::kPageTokens), false});
    launch.blocks = Size::symbol(step::kBatch);
  }
  return GpuInstance(std::make_shared<LoadedPlan>(plan, gpu, Preload(), nullptr, build_cubins));
}

}  // namespace tinyfuse::testing
