// Reads a plan.json, prepares its weights, and takes each of its programs through the runtime.
#include <array>
#include <cstdlib>
#include <cstring>

#include "ir/eval/evaluate.h"
#include "ir/plan/plan_json.h"
#include "runtime/stepper.h"
#include "support/error.h"
#include "tests/libfuzzer/harness.h"
#include "tests/runtime/example_plan.h"

namespace tinyfuse {
namespace {

constexpr size_t kMostBytes = 1 << 16;  // of one allocation, so that a run is short

template <class... Arguments>
cuda::Status succeed(Arguments...) {
  return cuda::kSuccess;
}

// It launches nothing. Its memory is the host's, so the sanitizer checks both ends of each copy.
Driver idle_driver() {
  Driver api;
#define TINYFUSE_SUCCEED(member, ...) api.member = succeed;
  TINYFUSE_DRIVER_FUNCTIONS(TINYFUSE_SUCCEED)
#undef TINYFUSE_SUCCEED
  api.host_allocate = [](void** memory, size_t bytes, unsigned) {
    if (bytes > kMostBytes) return cuda::kOutOfMemory;
    return posix_memalign(memory, kBufferAlignment, bytes);
  };
  api.host_free = [](void* memory) {
    std::free(memory);
    return cuda::kSuccess;
  };
  api.memory_allocate = [](cuda::Address* address, size_t bytes) {
    return driver().host_allocate(reinterpret_cast<void**>(address), bytes, 0);
  };
  api.memory_free = [](cuda::Address at) {
    return driver().host_free(reinterpret_cast<void*>(at));
  };
  api.upload = [](cuda::Address to, const void* from, size_t bytes, cuda::Handle) {
    std::memcpy(reinterpret_cast<void*>(to), from, bytes);
    return cuda::kSuccess;
  };
  api.download = [](void* to, cuda::Address from, size_t bytes, cuda::Handle) {
    std::memcpy(to, reinterpret_cast<void*>(from), bytes);
    return cuda::kSuccess;
  };
  return api;
}

Tensor small_zeros(const TensorType& type, const Bindings& sizes) {
  const std::vector<int64_t> shape = evaluate(type.shape, sizes);
  double count = 1;
  for (const int64_t extent : shape) count *= std::max<double>(static_cast<double>(extent), 1);
  if (count > kMostBytes) fail("{} would take long", to_string(type));
  return Tensor::zeros(type.dtype, shape);
}

std::shared_ptr<LoadedPlan> load(const Plan& plan) {
  for (const Node& node : plan.weights.nodes) small_zeros(node.type, {});
  const Tensors weights =
      evaluate(plan.weights, {}, [](const Node& node) { return small_zeros(node.type, {}); });
  const auto weight = [&](const std::string& name) {
    return WeightBytes{weights.at(name).bytes(), [](size_t, std::span<std::byte>) {}};
  };
  const auto cubins = [](const Plan&, const std::vector<int>& kernels) {
    return std::vector<std::string>(kernels.size());
  };
  return std::make_shared<LoadedPlan>(plan, Gpu{.multiprocessors = 3}, Preload{kEveryRole}, weight,
                                      cubins);
}

void call(Executor& executor, Role role) {
  const Plan& plan = executor.plan();
  Bindings sizes;
  for (const auto& symbol : input_symbols(plan)) sizes[symbol.first] = 2;
  Tensors inputs;
  for (const Declared& input : plan.inputs) inputs[input.name] = small_zeros(input.type, sizes);
  sizes = bind_sizes(plan.inputs, plan.requirements, inputs);
  if (role == Role::score) {
    sizes[step::kScored] = 1;
    inputs[step::kTargets] = small_zeros({DType::i32, {plan.inputs[0].type.shape[0]}}, sizes);
  }
  const Selection selection = select_forward(plan, executor.complete(sizes), role);
  executor.run(plan.programs[selection.program], selection.sizes, inputs);
}

}  // namespace

// With these four, the linker leaves out runtime/cuda/driver.cpp.
const Driver& driver() {
  static const Driver api = idle_driver();
  return api;
}
std::string Driver::cuda_version() const { return std::to_string(release); }
void check_cuda(cuda::Status status, std::string_view action) {
  if (status != cuda::kSuccess) fail("cannot {}", action);
}
bool runs_on(const Target&, const Gpu&) { return true; }

std::vector<std::string> harness::seeds() {
  const Plan language_model = testing::example_plan();
  Plan other = language_model;
  other.language_model.reset();
  other.programs = {language_model.programs[2]};
  other.programs[0].buffers.push_back(language_model.programs[0].buffers[3]);
  // No input grows longer than the longest seed.
  return {plan_to_json(language_model) + std::string(2000, ' '), plan_to_json(other)};
}

void harness::read(std::string_view bytes) {
  const std::optional<Plan> plan = plan_from_json(bytes);
  if (!plan) return;
  Executor executor(load(*plan));
  for (const Role role : {Role::prefill, Role::decode, Role::score}) {
    if (!has_cache(*plan)) break;
    // No kernel runs, so there is no token to wait for.
    Stepper stepper(executor, plan->schedule, [](const std::string&) {});
    const std::array<int32_t, 2> zeros = {};
    const std::span text = std::span(zeros).first(role == Role::decode ? 1 : 2);
    const StepRow row{.text = text, .pages = zeros, .targets = text.first(1)};
    stepper.grow_cache({1});
    stepper.begin_step({role, {&row, 1}});
  }
  call(executor, Role::forward);
  if (plan->language_model && !has_cache(*plan)) call(executor, Role::score);
}

}  // namespace tinyfuse
