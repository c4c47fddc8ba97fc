// Generated kernels compile with the real NVRTC, which needs no GPU.
#include <algorithm>
#include <numeric>

#include "codegen/cuda.h"
#include "engine/inspect/inspect.h"
#include "engine/load/build.h"
#include "runtime/cuda/kernel_cache.h"
#include "runtime/cuda/nvrtc.h"
#include "tests/fuzz/random_graph.h"
#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

void require_nvrtc() {
  if (const std::string why = error_of([] { nvrtc(); }); why != "no error") skip_program(why);
}

Plan plan_of(const Graph& graph, const CompileOptions& options) {
  require_nvrtc();
  Compilation compiled = compile(graph, options);
  print_kernels(compiled.plan, compiled.kernels);
  return std::move(compiled.plan);
}

void check_compiles(const Plan& plan) {
  std::vector<int> all(plan.kernels.size());
  std::iota(all.begin(), all.end(), 0);
  for (const std::string& cubin : build_cubins(plan, all)) CHECK(cubin.starts_with("\177ELF"));
}

Graph gpt2() { return resolve_source(TINYFUSE_SOURCE_DIR "/models/gpt2.json", {}).graph(); }

TEST_CASE("every kernel of GPT-2 compiles") {
  check_compiles(plan_of(gpt2(), {.max_batch = 8}));
  check_compiles(plan_of(gpt2(), {.dtype = DType::f32}));
  check_compiles(plan_of(
      gpt2(), {.target = make_target("sm_80"), .dtype = DType::bf16, .quantize = Code::int8}));
  check_compiles(plan_of(gpt2(), {.target = make_target("sm_75"), .dtype = DType::bf16}));
}

TEST_CASE("so do those that decode FP8 weights for tiles, and that multiply in FP8") {
  for (const auto& [arch, skipped] :
       {std::pair("sm_90a", "fp8_products"), {"sm_90a", ""}, {"sm_89", ""}}) {
    check_compiles(plan_of(gpt2(), {.target = make_target(arch),
                                    .disabled = {skipped},
                                    .quantize = Code::fp8,
                                    .only = CallChoice{Role::forward, {{"tokens", 512}}}}));
  }
}

TEST_CASE("so do those of an FP8 cache, on cards that convert FP8 and on those that do not") {
  for (const char* arch : {"sm_90a", "sm_80", "sm_75"}) {
    for (const Role role : {Role::prefill, Role::decode}) {
      Plan plan = plan_of(gpt2(), {.target = make_target(arch),
                                   .schedule = DecodeMode::launches,
                                   .has_fp8_cache = true,
                                   .only = CallChoice{role, {}}});
      std::erase_if(plan.kernels,
                    [](const KernelCode& each) { return !contains(each.source, "f8*"); });
      CHECK(plan.kernels.size() >= 2);
      check_compiles(plan);
    }
  }
}

TEST_CASE("a forced tier keeps to the instructions of its oldest card") {
  const Graph graph =
      resolve_source(TINYFUSE_SOURCE_DIR "/models/gpt2.json", {.settings = {{"n_layer", "1"}}})
          .graph();
  for (const char* oldest : {"sm_75", "sm_80"}) {
    const Target card = make_target(oldest);
    Plan plan = plan_of(graph, {.target = make_target("sm_90a", card.tier), .dtype = DType::bf16});
    // The source itself names its oldest card, so that NVRTC's target chooses nothing.
    for (const KernelCode& kernel : plan.kernels)
      CHECK(contains(kernel.source, fmt::format("#define OLDEST_ARCH {}0", card.capability)));
    plan.target = card;
    check_compiles(plan);
  }
}

TEST_CASE("the kernels of random graphs compile") {
  for (const uint64_t seed : fuzz::seeds_to_run(24)) {
    const std::string report =
        fuzz::check_seed(seed, [](const fuzz::RandomCase&, const fuzz::Oracle& oracle) {
          check_compiles(plan_of(oracle.graph, {}));
          return "";
        });
    CHECK_MESSAGE(report.empty(), report);
  }
}

TEST_CASE("the file that dump prints compiles whole") {
  require_nvrtc();
  const Source source = resolve_source(TINYFUSE_SOURCE_DIR "/models/gpt2.json", {});
  const Options options{.arch = "sm_90a", .settings = {{"n_layer", "2"}}};
  const KernelCode whole{.name = "gpt2",
                         .source = dump(source, options, "cuda", {Role::prefill}).at(0).text};
  const std::string ptx = compile_to_ptx(whole, Target{});
  for (const char* instruction :
       {"wgmma.mma_async", "cp.async.bulk.tensor", "mma.sync", "griddepcontrol.wait"}) {
    CHECK_MESSAGE(contains(ptx, instruction), instruction);
  }
}

TEST_CASE("NVRTC tells a kernel's registers and spills") {
  Plan plan = plan_of(resolve_source(TINYFUSE_SOURCE_DIR "/examples/softmax.json", {}).graph(), {});
  // A row of 128 values for each thread cannot stay in the 32 registers that these bounds allow.
  plan.kernels.push_back({.name = "tight", .source = R"(
    extern "C" __global__ __launch_bounds__(1024, 2) void tight(volatile float* x) {
      float held[128];
      _Pragma("unroll") for (int i = 0; i < 128; ++i) held[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 128; ++i) x[i] = held[127 - i];
    })"});
  for (const char* source : {"compiled", "cached"}) {
    INFO(source);
    const auto usage = find_usage(plan, {0, 1});
    CHECK(usage[0].value_or(KernelUsage{}).registers >= 32);
    CHECK(usage[0].value_or(KernelUsage{0, 1}).spill_bytes == 0);
    CHECK(usage[1].value_or(KernelUsage{}).registers == 32);
    CHECK(usage[1].value_or(KernelUsage{}).spill_bytes >= 96 * 4);
  }
}

TEST_CASE("line information points into the kernel's own source") {
  const Plan plan =
      plan_of(resolve_source(TINYFUSE_SOURCE_DIR "/examples/identity.json", {}).graph(), {});
  const std::string& source = plan.kernels.at(0).source;
  const std::string before = source.substr(0, source.find("= s2 + c2"));
  const std::string ptx = compile_to_ptx(plan.kernels[0], plan.target);
  CHECK(contains(ptx, "\"/kernels/y_forward.cu\""));
  CHECK(contains(ptx, fmt::format(".loc\t1 {} ", std::ranges::count(before, '\n') + 1)));
}

TEST_CASE("a pointwise chain loads and stores 16 bytes at a time") {
  const Plan plan =
      plan_of(resolve_source(TINYFUSE_SOURCE_DIR "/examples/identity.json", {}).graph(), {});
  const std::string ptx = compile_to_ptx(plan.kernels.at(0), plan.target);
  CHECK(contains(ptx, "ld.global.v4"));
  CHECK(contains(ptx, "st.global.v4"));
}

}  // namespace
}  // namespace tinyfuse::testing
