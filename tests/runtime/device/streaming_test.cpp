// Weights that are streamed to a GPU and prepared there have the bits that the CPU gives them.
#include <cmath>
#include <cstring>

#include "engine/load/build.h"
#include "engine/weights/random.h"
#include "engine/weights/stream_weights.h"
#include "runtime/cuda/kernel_cache.h"
#include "support/parallel.h"
#include "tests/device_testing.h"
#include "tests/runtime/driver_spy.h"

namespace tinyfuse::testing {
namespace {

// A checkpoint of two layers, whose tables are long enough for slices.
struct Streamed {
  const Gpu gpu = require_gpu();
  TemporaryFolder folder;
  Options options;
  Path graph;
  Tensors tensors;
  std::set<std::string> on_gpu;  // the buffers that the last load did not leave to the CPU
  int64_t launches = 0;

  Streamed(const std::string& model, DType stored, DType dtype)
      : graph(Path(TINYFUSE_SOURCE_DIR) / "models" / (model + ".json")) {
    options = {.weights = "random", .dtype = dtype, .max_context = 64};
    options.settings = {{"n_layer", "2"}, {"n_embd", "32"}, {"n_head", "1"}, {"n_positions", "64"}};
    if (model == "llama") {
      options.settings = {{"num_hidden_layers", "2"},
                          {"hidden_size", "32"},
                          {"intermediate_size", "80"},
                          {"num_attention_heads", "2"},
                          {"num_key_value_heads", "1"}};
    }
    options.settings["vocab_size"] = "600";
    const Source source = resolve_source(graph, options);
    for (const NodeId id : nodes_of(source.graph(), Op::weight)) {
      tensors[source.loaded.weight_names.at(source.graph()[id].name).back()] =
          convert(random_weight(source.graph(), id), stored);
    }
    options.weights = folder.path / "model.safetensors";
  }

  void load(int64_t worth_kernels = 0) {
    write_safetensors(options.weights, tensors);
    const Source source = resolve_source(graph, options);
    const Plan plan = build(source, compile_options(source, options, gpu)).plan;
    const WeightSource on_cpu = prepare_weights(plan, open_weights(source));
    const std::map<std::string, size_t> sizes = weight_sizes(plan, kEveryRole);
    std::mutex mutex;
    on_gpu.clear();
    for (const auto& [name, size] : sizes) on_gpu.insert(name);
    const auto left_to_cpu = [&](const std::string& name) {
      const std::scoped_lock lock(mutex);
      on_gpu.erase(name);
      return on_cpu(name);
    };
    launches = 0;
    const Spy<&Driver::launch> spy([&](auto...) { ++launches; });
    const LoadedPlan loaded(plan, gpu, {kEveryRole}, left_to_cpu, build_cubins,
                            stream_weights(open_weights(source), {1024, 8192}, worth_kernels));
    const Stream stream(loaded.device());
    for (const auto& entry : sizes) {
      const std::string& name = entry.first;
      const size_t size = entry.second;
      std::vector<std::byte> actual(size);
      std::vector<std::byte> expected(size);
      stream.download(actual.data(), loaded.weight(name), size);
      stream.synchronize();
      on_cpu(name).read(0, expected);
      const bool is_same = actual == expected;
      CHECK_MESSAGE(is_same, name);
    }
  }
};

TEST_CASE("every matrix is cast, scaled, merged and transposed on the GPU, to the CPU's bits") {
  using enum DType;
  Streamed llama("llama", bf16, bf16);
  llama.load();
  CHECK(llama.on_gpu.size() == 2 + 2 * 4);
  CHECK(llama.launches == 3 + 2 * 2);  // the head in slices, and those with a norm's gain
  llama.load(kWorthKernels);
  CHECK(llama.on_gpu.size() == 1 + 2 * 2);
  CHECK(llama.launches == 0);

  Streamed gpt2("gpt2", f32, f16);
  gpt2.load();
  CHECK(gpt2.on_gpu.size() == 2 + 2 * 4);
}

TEST_CASE("the CPU takes over where there is no kernel to be had, or no memory for its inputs") {
  Streamed llama("llama", DType::bf16, DType::bf16);
  const auto load_module = std::exchange(
      writable_driver().module_load, [](cuda::Handle*, const void*) { return cuda::kNoDevice; });
  CHECK_NOTHROW(llama.load());
  writable_driver().module_load = load_module;
  CHECK(llama.on_gpu.size() == 1 + 2 * 2);

  static const auto allocate = driver().memory_allocate;
  writable_driver().memory_allocate = [](cuda::Address* address, size_t bytes) {
    const size_t gate = size_t{2} * 80 * 32;
    return bytes == gate ? cuda::kOutOfMemory : allocate(address, bytes);
  };
  CHECK_NOTHROW(llama.load());
  writable_driver().memory_allocate = allocate;
  CHECK(llama.on_gpu.size() == 2 + 2 * 3);
}

TEST_CASE("8-bit weights are left to the CPU, and the head that stays wide is not") {
  Streamed llama("llama", DType::bf16, DType::bf16);
  llama.options.quantize = Code::int8;
  llama.load();
  CHECK(llama.on_gpu.size() == 2);
}

TEST_CASE("a matrix that an adapter changes is not taken from the file as it is") {
  Streamed llama("llama", DType::bf16, DType::bf16);
  const Path adapter = llama.folder.path / "lora";
  std::filesystem::create_directory(adapter);
  write_file(adapter / "adapter_config.json", R"({"peft_type": "LORA", "r": 2, "lora_alpha": 2})");
  Tensors factors;
  for (const char* module : {"q_proj", "o_proj"}) {
    const std::string name = fmt::format("base_model.model.model.layers.0.self_attn.{}", module);
    factors[name + ".lora_A.weight"] = random_floats("a", DType::f32, {2, 32}, 0, 1);
    factors[name + ".lora_B.weight"] = random_floats("b", DType::f32, {32, 2}, 0, 1);
  }
  write_safetensors(adapter / "adapter_model.safetensors", factors);
  llama.options.adapter = adapter;
  llama.load();
  CHECK(llama.on_gpu.size() == 2 + 2 * 4 - 2);
}

TEST_CASE("a streamed weight that is or becomes infinite is refused by name") {
  for (const auto& [name, value, part] :
       {std::tuple("layers.1.mlp.down_proj.weight", HUGE_VAL, "is not finite"),
        {"layers.0.mlp.up_proj.weight", std::nan(""), "is not finite"},
        {"lm_head.weight", 1e6, "which overflows f16"}}) {
    Streamed llama("llama", value == 1e6 ? DType::bf16 : DType::f16, DType::f16);
    const Tensor& weight = llama.tensors.at(name);
    weight.set(weight.count() - 1, value);
    const std::string error = error_of([&] { llama.load(); });
    CHECK_MESSAGE((contains(error, name) && contains(error, part)), error);
  }
}

TEST_CASE("an upload of many chunks, by more threads than there are buffers, arrives whole") {
  const Device device(require_gpu());
  const Tensor values = random_integers("values", DType::i32, {20, 10001}, 1 << 30);
  const DeviceMemory memory(device, values.bytes(), "a test");
  const WeightBytes all = bytes_of(values);
  StagedCopier copier(device, 1000);
  const size_t each = all.size / 20;
  const auto upload_row = [&](size_t row) {
    const auto read = [&](size_t at, std::span<std::byte> to) { all.read(row * each + at, to); };
    copier.upload(memory.address() + row * each, {each, read});
  };
  parallel_for(20, upload_row, 20);
  std::vector<std::byte> arrived(all.size);
  const Stream stream(device);
  stream.download(arrived.data(), memory.address(), all.size);
  stream.synchronize();
  CHECK(std::memcmp(arrived.data(), values.data.get(), all.size) == 0);
}

}  // namespace
}  // namespace tinyfuse::testing
