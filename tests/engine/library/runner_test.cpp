// Running on the caller's own buffers and stream.
#include "ir/eval/compare.h"
#include "runtime/cuda/device.h"
#include "tests/engine/library/loading.h"

namespace tinyfuse::testing {
namespace {

// A caller with its own stream and device memory.
struct Calling : Loading {
  TensorView on_gpu(const Tensor& tensor) {
    const cuda::Address address =
        memory.emplace_back(device, tensor.bytes() + 256, "a test").address();
    stream.upload(address, tensor.data.get(), tensor.bytes());
    return {reinterpret_cast<void*>(address), tensor.dtype, tensor.shape};
  }
  TensorViews outputs_for(const Model& model, const TensorViews& inputs) {
    TensorViews outputs = model.outputs_for(inputs);
    for (auto& [name, view] : outputs)
      view = on_gpu(kept.emplace_back(Tensor::zeros(view.dtype, view.shape)));
    return outputs;
  }
  Tensor read(const TensorView& view) const {
    Tensor tensor = Tensor::zeros(view.dtype, view.shape);
    stream.download(tensor.data.get(), reinterpret_cast<cuda::Address>(view.data), tensor.bytes());
    stream.synchronize();
    return tensor;
  }
  static TensorView on_host(const Tensor& tensor) {
    return {tensor.data.get(), tensor.dtype, tensor.shape};
  }

  Device device{require_gpu()};
  Stream stream{device};
  std::vector<DeviceMemory> memory;
  std::vector<Tensor> kept;
};

TEST_CASE_FIXTURE(Calling, "a run is ordered by the caller's stream alone, and matches the CPU") {
  const Model model = load("cuda");
  Runner runner(model, stream.handle());
  Runner on_cpu(load("cpu"));
  for (const int64_t tokens : {5, 20, 5}) {
    const Tensor ids = random_integers(std::to_string(memory.size()), DType::i32, {1, tokens}, 257);
    const Tensor expected = Tensor::zeros(DType::f32, {1, tokens, 257});
    on_cpu.run({{"ids", on_host(ids)}}, {{"logits", on_host(expected)}});
    const TensorViews inputs = {{"ids", on_gpu(ids)}};
    const TensorViews outputs = outputs_for(model, inputs);
    for (int repeat = 0; repeat < 2; ++repeat) {
      stream.zero(reinterpret_cast<cuda::Address>(outputs.at("logits").data), expected.bytes());
      runner.run(inputs, outputs);
      CHECK(compare(read(outputs.at("logits")), expected).error < 1e-5);
    }
  }
}

TEST_CASE_FIXTURE(Calling, "memory that a kernel could not use is refused before any launch") {
  const Model model = load("cuda", "identity.json");
  Runner runner(model, stream.handle());
  const Tensor host = random_floats("x", DType::f32, {64, 8}, 0, 1);
  const TensorView x = on_gpu(host);
  const TensorView y = outputs_for(model, {{"x", x}}).at("y");
  const auto refusal = [&](const TensorViews& inputs, const TensorViews& outputs) {
    return error_of([&] { runner.run(inputs, outputs); });
  };
  CHECK(contains(refusal({}, {{"y", y}}), "\"x\""));
  CHECK(contains(refusal({{"x", x}}, {}), "\"y\" (f32[64, 8]) is missing"));
  CHECK(contains(refusal({{"x", x}, {"z", x}}, {{"y", y}}), "no input \"z\""));
  CHECK(
      contains(refusal({{"x", x}}, {{"y", {y.data, DType::f16, y.shape}}}), "must be f32[64, 8]"));
  CHECK(contains(refusal({{"x", {x.data, x.dtype, {-1, 8}}}}, {{"y", y}}), "at least"));
  CHECK(contains(refusal({{"x", x}}, model.outputs_for({{"x", x}})), "no memory"));
  CHECK(contains(refusal({{"x", on_host(host)}}, {{"y", y}}), "not memory of cuda:0"));
  CHECK(contains(refusal({{"x", x}}, {{"y", x}}), "overlaps"));
  CHECK(contains(refusal({{"x", {static_cast<float*>(x.data) + 1, x.dtype, x.shape}}}, {{"y", y}}),
                 "256 bytes"));
  runner.run({{"x", {nullptr, x.dtype, {0, 8}}}}, {{"y", {nullptr, y.dtype, {0, 8}}}});
  runner.run({{"x", x}}, {{"y", y}});
  CHECK(compare(read(y), random_floats("", DType::f32, {64, 8}, 1, 0)).error < 1e-6);
}

TEST_CASE_FIXTURE(Calling,
                  "finish reports an index out of range once, and the thread keeps its context") {
  const Model model = load("cuda");
  const Tensor ids = Tensor::zeros(DType::i32, {1, 3});
  ids.set(1, int64_t{257});
  const TensorViews inputs = {{"ids", on_gpu(ids)}};
  const TensorViews outputs = outputs_for(model, inputs);
  stream.synchronize();
  driver().context_set(nullptr);
  {
    Runner runner(model);
    runner.run(inputs, outputs);
    CHECK(contains(error_of([&] { runner.finish(); }), "out of range"));
    runner.finish();
    Sequence(load("cuda")).generate("a", {.max_tokens = 2});
  }
  cuda::Handle current = &current;
  driver().context_get(&current);
  CHECK(current == nullptr);
}

}  // namespace
}  // namespace tinyfuse::testing
