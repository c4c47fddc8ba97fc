// Loading, using and freeing a model many times gives everything back, on the host and the GPU.
#include <fmt/ranges.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "runtime/cuda/device.h"
#include "tests/engine/library/loading.h"
#include "tests/runtime/driver_spy.h"

namespace tinyfuse::testing {
namespace {

// The driver's objects of one kind.
template <auto create, auto destroy>
struct Tally {
  std::atomic<int> made = 0;
  std::atomic<int> live = 0;
  Spy<create> creating{[this](auto...) {
    ++made;
    ++live;
  }};
  Spy<destroy> destroying{[this](auto...) { --live; }};
};

int64_t entries_in(const Path& folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

// Under AddressSanitizer the heap reads as empty, and its own leak check takes over.
struct Usage {
  int64_t heap = static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd);
  int64_t threads = entries_in("/proc/self/task");
  int64_t descriptors = entries_in("/proc/self/fd");
  int64_t mappings = std::ranges::count(read_file("/proc/self/maps"), '\n');
};

// The least that has a KV cache, so that the simulator is quick.
constexpr const char* kGraph = R"({
  "format": 1,
  "inputs": {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}},
  "symbols": {"batch": {"min": 1}, "tokens": {"min": 1, "max": 16}},
  "weights": {"words": {"shape": [128, 8]}, "head": {"shape": [8, 128]}},
  "nodes": [
    {"out": "x", "op": "gather", "in": ["words", "ids"]},
    {"out": "key", "op": "iota", "size": "tokens"},
    {"out": "query", "op": "reshape", "in": ["key"], "shape": ["tokens", 1]},
    {"out": "causal", "op": "le", "in": ["key", "query"]},
    {"out": "keys", "op": "transpose", "in": ["x"], "perm": [0, 2, 1]},
    {"out": "scores", "op": "where", "in": ["causal", {"op": "matmul", "in": ["x", "keys"]}, "-inf"]},
    {"out": "mix", "op": "matmul", "in": [{"op": "softmax", "in": ["scores"]}, "x"]},
    {"out": "logits", "op": "matmul", "in": ["mix", "head"]}
  ],
  "outputs": ["logits"]
})";

struct Reloading : Loading {
  Reloading() {
    write_file(at("graph.json"), kGraph);
    succeeds({"compile", "graph.json", "--weights", "random", "--tokenizer", "tiny", "--dtype",
              "f32", "--bundle", "--schedule", "launches", "-o", "bundle"});
    std::filesystem::copy(at("bundle"), at("damaged"), std::filesystem::copy_options::recursive);
    write_file(at("damaged/kernels/sample_decode.cubin"), "");
  }

  // Most take the bundle, which is quickest, and replays CUDA graphs. The graph is compiled as it
  // loads, and gets a persistent kernel.
  Model model_for(int turn) const {
    if (turn == 0) return load("cpu", "tiny");
    if (turn > 1) return load("cuda", "bundle");
    return Model::load(at("graph.json"), {"cuda", "random", at("tiny"), DType::f32});
  }

  void take_turn(int turn) const {
    const Model model = model_for(turn);
    Sequence sequence(model);
    CHECK(sequence.generate("a", {.max_tokens = 1}).tokens.size() == 1);
    if (turn > 2) return;
    CHECK(sequence.generate("bcd", {.max_tokens = 11}).tokens.size() == 11);  // enough for a graph
    CHECK(model.score("a", "b").count == 1);
    CHECK(contains(error_of([&] { load("cuda", "damaged"); }), "checksum"));  // halfway through
  }
};

TEST_CASE_FIXTURE(Reloading, "200 loads leak nothing") {
  constexpr int kLoads = 200;
  constexpr int kRound = 40;
  // With no other user the context would end after each load, and take any leak with it.
  const Device device(require_gpu());
  for (int turn = 0; turn < 4; ++turn) take_turn(turn);

  const Tally<&Driver::context_retain, &Driver::context_release> contexts;
  const Tally<&Driver::memory_allocate, &Driver::memory_free> memory;
  const Tally<&Driver::host_allocate, &Driver::host_free> pinned;
  const Tally<&Driver::module_load, &Driver::module_unload> modules;
  const Tally<&Driver::stream_create, &Driver::stream_destroy> streams;
  const Tally<&Driver::event_create, &Driver::event_destroy> events;
  const Tally<&Driver::capture_end, &Driver::graph_destroy> graphs;
  const Tally<&Driver::graph_instantiate, &Driver::graph_exec_destroy> executables;
  const size_t free_before = device.free_bytes();
  const Usage before;
  std::array<int64_t, kLoads / kRound> growth{};  // a pool levels off, where a leak goes on
  for (int64_t& so_far : growth) {
    for (int turn = 0; turn < kRound; ++turn) take_turn(turn);
    so_far = Usage().heap - before.heap;
  }
  const Usage after;
  Stream(device).time([] {});  // only timing makes events

#define CHECK_ALL_FREED(tally) \
  CHECK((tally).made > 0);     \
  CHECK((tally).live == 0)
  CHECK_ALL_FREED(contexts);
  CHECK_ALL_FREED(memory);
  CHECK_ALL_FREED(pinned);
  CHECK_ALL_FREED(modules);
  CHECK_ALL_FREED(streams);
  CHECK_ALL_FREED(events);
  CHECK_ALL_FREED(graphs);
  CHECK_ALL_FREED(executables);
  // The C library keeps some stacks for later threads, and a real driver has pools of its own.
  const bool is_real = !is_simulated(device.gpu());
  CHECK(device.free_bytes() + (is_real ? 4 << 20 : 0) >= free_before);
  CHECK(after.threads - before.threads < kLoads / 20);  // a joined one may be listed for a moment
  CHECK(after.descriptors == before.descriptors);
  CHECK(after.mappings - before.mappings < kLoads / 4);
  CHECK(after.heap - before.heap < kLoads * (is_real ? 256 : 24));
  MESSAGE(fmt::format("round by round, the heap had grown by {} bytes; the mappings grew by {}",
                      fmt::join(growth, ", "), after.mappings - before.mappings));
}

}  // namespace
}  // namespace tinyfuse::testing
