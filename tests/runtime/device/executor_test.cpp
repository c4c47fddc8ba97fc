// Loading, binding and launching, on a plan that is small enough to write by hand.
#include "runtime/executor.h"
#include "engine/weights/weights.h"

#include "ir/builder.h"
#include "runtime/cuda/kernel_cache.h"
#include "runtime/stream_callers.h"
#include "tests/device_testing.h"
#include "tests/runtime/driver_spy.h"

namespace tinyfuse::testing {
namespace {

using Ints = std::vector<int32_t>;

constexpr const char* kLookUp = R"(
extern "C" __global__ void look_up(const int* ids, const int* table, int* found, int* fault, int n) {
  const int i = blockIdx.x * 32 + threadIdx.x;
  if (i >= n) return;
  if (ids[i] >= 4) *fault = 1;
  found[i] = table[ids[i] % 4];
})";

constexpr const char* kAddCalls = R"(
extern "C" __global__ void add_calls(const int* found, int* calls, int* out, long long n) {
  *calls += 1;
  for (long long i = 0; i < n; ++i) out[i] = found[i] + *calls;
})";

// out = -table[ids] + the number of calls so far. The weight graph does the negation.
Plan small_plan(const Gpu& gpu) {
  Plan plan;
  plan.target = make_target(std::to_string(gpu.capability), Tier::plain);
  Builder weights;
  const NodeId table = weights.leaf(Op::weight, "table", {DType::i32, {4}});
  weights.graph.outputs = {{"negated", weights.pointwise(Pointwise::neg, {table})},
                           {"unused", weights.leaf(Op::weight, "absent", {DType::i32, {4}})}};
  plan.weights = weights.graph;
  plan.kernels = {{.name = "look_up", .threads = 32, .source = kLookUp},
                  {.name = "add_calls", .threads = 1, .source = kAddCalls}};
  const Size n = Size::symbol("n");
  Program& program = plan.programs.emplace_back();
  program.buffers = {{"ids", Storage::input, {DType::i32, {n}}},
                     {"negated", Storage::weight, {DType::i32, {4}}},
                     {"found", Storage::arena, {DType::i32, {n}}, 256},
                     {"fault", Storage::fault, {DType::i32, {}}},
                     {"calls", Storage::state, {DType::i32, {1}}},
                     {"out", Storage::output, {DType::i32, {n}}}};
  program.arena_bytes = 256 + 4 * n;
  program.launches = {
      {0,
       {BufferArgument{0}, BufferArgument{1}, BufferArgument{2}, BufferArgument{3},
        SizeArgument{n, false}},
       ceil_div(n, 32)},
      {1, {BufferArgument{2}, BufferArgument{4}, BufferArgument{5}, SizeArgument{n, true}}, 1}};
  return plan;
}

Tensor tensor_of(const Ints& values) {
  Tensor tensor = Tensor::zeros(DType::i32, {static_cast<int64_t>(values.size())});
  std::copy(values.begin(), values.end(), tensor.as<int32_t>());
  return tensor;
}

Ints values_of(const Tensor& tensor) {
  return {tensor.as<int32_t>(), tensor.as<int32_t>() + tensor.count()};
}

Tensor checkpoint(const Node& node) {
  if (node.name != "table") fail("\"{}\" should not be loaded", node.name);
  return tensor_of({10, 20, 30, 40});
}

std::shared_ptr<LoadedPlan> load_plan(const Plan& plan) {
  return std::make_shared<LoadedPlan>(plan, require_gpu(), Preload{{Role::forward}, {}},
                                      prepare_weights(plan, {checkpoint}), build_cubins);
}

std::shared_ptr<LoadedPlan> load_small_plan() { return load_plan(small_plan(require_gpu())); }

Ints run(Executor& executor, const Ints& ids) {
  const Bindings sizes = {{"n", static_cast<int64_t>(ids.size())}};
  return values_of(
      executor.run(executor.plan().programs[0], sizes, {{"ids", tensor_of(ids)}}).at("out"));
}

TEST_CASE("state starts as zeros, lasts between calls, and belongs to one executor") {
  const auto loaded = load_small_plan();
  Executor first(loaded);
  Executor second(loaded);
  CHECK(run(first, {3, 0}) == Ints{-39, -9});
  CHECK(run(first, {1}) == Ints{-18});
  CHECK(run(second, {1}) == Ints{-19});
}

TEST_CASE("memory grows only for a larger call, and a size may be zero") {
  Executor executor(load_small_plan());
  CHECK(run(executor, {}).empty());
  const int64_t small = executor.epoch();
  CHECK(run(executor, Ints(100, 2)) == Ints(100, -28));
  const int64_t large = executor.epoch();
  CHECK(large > small);
  CHECK(run(executor, Ints(33, 0)) == Ints(33, -7));
  CHECK(executor.epoch() == large);
}

TEST_CASE("calls of ever new sizes keep only the CUDA graphs that were used last") {
  int made = 0;
  int destroyed = 0;
  const Spy<&cuda::DriverFunctions::graph_instantiate> making([&](auto...) { ++made; });
  const Spy<&cuda::DriverFunctions::graph_exec_destroy> destroying([&](auto...) { ++destroyed; });
  Executor executor(load_small_plan());
  const auto recur = [&](int64_t count) {
    for (int i = 0; i < 10; ++i)
      executor.run(executor.plan().programs[0], {{"n", count}}, {{"ids", tensor_of(Ints(count))}},
                   true);
  };
  for (int64_t count = 100; count > 0; --count) {
    recur(100);
    recur(count);
  }
  CHECK(made == 100);
  CHECK(made - destroyed == 64);
}

TEST_CASE("a fault is an error, and the next call works") {
  Executor executor(load_small_plan());
  CHECK(contains(error_of([&] { run(executor, {0, 4}); }), "out of range"));
  CHECK(run(executor, {0}) == Ints{-8});
}

TEST_CASE(
    "a capture runs nothing until it is replayed, and one that throws leaves the stream usable") {
  Executor executor(load_small_plan());
  const Stream& stream = executor.stream();
  const Program& program = executor.plan().programs[0];
  const Bindings sizes = {{"n", 1}};
  const Tensors inputs = {{"ids", tensor_of({0})}};
  const BoundProgram bound = executor.bind(program, sizes, executor.stage(program, sizes, inputs));
  const auto out = [&] {
    return values_of(executor.read(bound.address(5), {DType::i32, {1}}, {}));
  };
  CHECK(error_of([&] { stream.capture([] { fail("stop"); }); }) == "stop");
  const CudaGraph graph = stream.capture([&] { bound.launch(stream); });
  stream.replay(graph);
  stream.replay(graph);
  CHECK(out() == Ints{-8});
  bound.launch_one(stream, 1);
  CHECK(out() == Ints{-7});
}

// Calls on the test's own memory and streams.
class Framework {
 public:
  void queue(const Stream& stream, const Ints& ids) {
    stream.upload(ids_.address(), ids.data(), ids.size() * sizeof(int32_t));
    stream.synchronize();
    run(stream, std::ssize(ids));
  }
  void run(const Stream& stream, int64_t count) {
    callers_.run(stream.handle(), {{"n", count}}, std::array{ids_.address(), out_.address()});
  }
  int32_t first_result(const Stream& stream) const {
    int32_t result = 0;
    stream.download(&result, out_.address(), sizeof(result));
    stream.synchronize();
    return result;
  }
  const Device& device() const { return loaded_->device(); }

 private:
  std::shared_ptr<LoadedPlan> loaded_ = load_small_plan();
  StreamCallers callers_{loaded_, {{"ids"}, {"out"}}};
  DeviceMemory ids_{device(), 4096, "ids"};
  DeviceMemory out_{device(), 4096, "results"};
};

TEST_CASE("a call that is replayed reads its new input, also after the arena has moved") {
  Framework framework;
  const Stream stream(framework.device());
  int32_t calls = 0;
  for (const int count : {1, 1, 1, 1, 1, 1000, 1, 1, 1, 1, 1000}) {
    const int32_t id = ++calls % 4;
    framework.queue(stream, Ints(count, id));
    CHECK(framework.first_result(stream) == calls - 10 * (id + 1));
  }
  const Stream other(framework.device());
  framework.queue(other, {0});
  CHECK(framework.first_result(other) == -9);  // it has memory of its own
}

TEST_CASE("a call throws for its own bad index, and waits for no more than the check") {
  Framework framework;
  const Stream stream(framework.device());
  for (int call = 0; call < 3; ++call) {  // the later ones are replayed
    CHECK(contains(error_of([&] { framework.queue(stream, {4}); }), "out of range"));
    framework.queue(stream, {0});
  }
  CHECK(framework.first_result(stream) == -4);
  std::string order;
  const Spy<&Driver::launch> launches([&](auto...) { order += "launch "; });
  const Spy<&Driver::event_record> marks([&](auto...) { order += "mark "; });
  const Spy<&Driver::event_synchronize> waits([&](auto...) { order += "wait"; });
  const Spy<&Driver::stream_synchronize> finishes([&](auto...) { order += "finish"; });
  framework.run(stream, 1);
  CHECK(order == "launch mark launch wait");
}

TEST_CASE("a caller's own CUDA graph gives its memory back when it goes") {
  const std::shared_ptr<LoadedPlan> loaded = load_small_plan();
  const Stream stream(loaded->device());
  const DeviceMemory ids(loaded->device(), 4, "ids");
  const DeviceMemory out(loaded->device(), 4, "results");
  std::optional<CudaGraph> graph = stream.capture([&] {
    StreamCallers(loaded, {{"ids"}, {"out"}})
        .run(stream.handle(), {{"n", 1}}, std::array{ids.address(), out.address()});
  });
  CHECK(loaded.use_count() == 2);
  graph.reset();
  for (int tries = 0; tries < 1000 && loaded.use_count() > 1; ++tries)  // another thread frees it
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  CHECK(loaded.use_count() == 1);
}

TEST_CASE("a caller's own CUDA graph keeps its memory, whatever is called later") {
  Framework framework;
  const Stream stream(framework.device());
  const CudaGraph graph = stream.capture([&] { framework.run(stream, 1); });
  framework.queue(stream, Ints(1000, 2));
  stream.replay(graph);
  CHECK(framework.first_result(stream) == -29);
}

TEST_CASE("freeing during a capture does not spoil it") {
  std::optional<Executor> unwanted(load_small_plan());
  run(*unwanted, {0});
  Framework framework;
  const Stream stream(framework.device());
  framework.queue(stream, {0});
  std::set<int> modes;  // the simulator does not mind which
  const Spy<&Driver::memory_free> spy([&](cuda::Address) {
    int mode = 0;
    driver().exchange_capture_mode(&mode);
    modes.insert(mode);
    driver().exchange_capture_mode(&mode);
  });
  stream.replay(stream.capture([&] {
    framework.run(stream, 1);
    unwanted.reset();
  }));
  CHECK(framework.first_result(stream) == -9);
  CHECK(modes == std::set{cuda::kCaptureRelaxed});
}

TEST_CASE("a driver before CUDA 12.3 is given no dependent launch to capture") {
  Plan plan = small_plan(require_gpu());
  plan.target = make_target(plan.target.arch());
  if (!plan.target.dependent_launch()) return;
  Executor executor(load_plan(plan));
  const Program& program = executor.plan().programs[0];
  const Bindings sizes = {{"n", 1}};
  const Tensors inputs = {{"ids", tensor_of({0})}};
  const BoundProgram bound = executor.bind(program, sizes, executor.stage(program, sizes, inputs));
  unsigned dependent = 0;
  const Spy<&Driver::launch> spy(
      [&](const cuda::LaunchConfig* config, auto...) { dependent += config->attribute_count; });
  const int own = driver().release;
  for (const int release : {12020, own}) {
    writable_driver().release = release;
    executor.stream().capture([&] { bound.launch(executor.stream()); });
    CHECK(dependent == (release >= 12030 ? program.launches.size() : 0));
  }
  executor.finish();
}

TEST_CASE("running out of memory says how much was needed, and what to lower") {
  constexpr int64_t kTooMany = 1'000'000'000'000;  // i32s
  Plan plan = small_plan(require_gpu());
  const Program sound = plan.programs[0];
  Executor executor(load_plan(plan));
  const auto message_of = [&](const Program& program) {
    return error_of([&] { executor.run(program, {{"n", 1}}, {{"ids", tensor_of({0})}}); });
  };
  Program large = sound;
  large.arena_bytes = 4 * kTooMany;
  CHECK(contains(message_of(large), "4000000 MB are needed for intermediate results"));
  CHECK(contains(message_of(large), "the size of the input"));
  large = sound;
  large.buffers.push_back({"keys", Storage::state, {DType::i32, {kTooMany}}});
  CHECK(contains(message_of(large), "4000000 MB are needed for keys"));
  CHECK(contains(message_of(large), "Lower `cache_memory`"));
  CHECK(run(executor, {0}) == Ints{-9});

  plan.programs[0].buffers[1].type.shape = {kTooMany};
  const std::string message = error_of([&] { load_plan(plan); });
  CHECK(contains(message, "4000000 MB are needed for the weights"));
  CHECK(contains(message, "dtype = f16 or the tinyfuse command's --quantize int8"));
}

TEST_CASE("a plan for another architecture is refused, with both names") {
  const Gpu gpu = require_gpu();
  Plan plan = small_plan(gpu);
  plan.target = make_target(gpu.capability == 75 ? "sm_80" : "sm_75");
  const std::string message =
      error_of([&] { const LoadedPlan loaded(plan, gpu, {}, nullptr, build_cubins); });
  CHECK(contains(message, plan.target.arch()));
  CHECK(contains(message, gpu.name));
}

}  // namespace
}  // namespace tinyfuse::testing
