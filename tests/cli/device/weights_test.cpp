// A model's weights on the simulator or a GPU: their type, their range, and files that change.
#include "engine/package/bundle.h"
#include "engine/package/plan_folder.h"
#include "engine/run/open.h"
#include "tests/cli/command.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {
namespace {

namespace fs = std::filesystem;

struct OnDevice : Sandbox {
  OnDevice() { require_gpu(); }

  // y = x * w.
  void write_scaling(double w) const {
    fs::create_directory(at("scale"));
    write_file(at("scale/graph.json"), R"({"format": 1,
      "inputs": {"x": {"dtype": "f32", "shape": [1, 1]}}, "weights": {"w": {"shape": [1, 1]}},
      "nodes": [{"out": "y", "op": "matmul", "in": ["x", "w"]}], "outputs": ["y"]})");
    write_safetensors(at("scale/model.safetensors"), {{"w", one_element(w)}});
  }
  static Tensor one_element(double value) {
    Tensor tensor = Tensor::zeros(DType::f32, {1, 1});
    tensor.set(0, value);
    return tensor;
  }
  static double weight_of(Instance& model) {
    return as_double(model.run({{"x", one_element(1)}}).at("y").get(0));
  }
};

TEST_CASE_FIXTURE(OnDevice, "a GPU and a bundle refuse a weight that is or becomes infinite") {
  write_safetensors(at("x"), {{"x", one_element(1)}});
  for (const auto& [value, part] : {std::pair(1e5, R"("w" reaches 100000, which overflows f16)"),
                                    std::pair(HUGE_VAL, R"("w" is not finite)")}) {
    write_scaling(value);
    refuses({"run", "scale", "--input", "x", "-o", "y", "--dtype", "f16"}, {part});
    refuses({"compile", "scale", "--bundle", "-o", "bundle", "--dtype", "f16"}, {part});
  }
}

TEST_CASE_FIXTURE(OnDevice, "a bf16 checkpoint gives a bf16 plan, and a plan keeps its type") {
  write_file(at("table.json"), R"({"format": 1,
    "inputs": {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}},
    "weights": {"w": {"shape": [257, 257]}},
    "nodes": [{"out": "logits", "op": "gather", "in": ["w", "ids"]}], "outputs": ["logits"]})");
  const auto save = [&](DType dtype) {
    write_safetensors(at("tiny/model.safetensors"), {{"w", Tensor::zeros(dtype, {257, 257})}});
  };
  const auto compile = [&](const char* plan) {
    succeeds({"compile", "table.json", "--weights", "tiny", "--max-context", "8", "-o", plan});
  };
  save(DType::f32);
  compile("f16");
  save(DType::bf16);
  compile("bf16");
  for (const char* plan : {"f16", "bf16"}) {
    succeeds({"compile", plan, "-o", plan, "--dtype", plan});
    CHECK(json::parse(read_file(at(plan) / "plan.json"))["dtype"] == plan);
  }
  CHECK(!contains(succeeds({"generate", "bf16", "a", "-n", "1", "--device", "cpu"}).err, "dtype"));

  const Words words = {"generate", "bf16", "--prompts", "-", "-n", "0", "-o", "out", "--resume"};
  succeeds(words, "a");
  Words other = words;
  other[1] = "f16";
  CHECK(contains(tinyfuse(other, "a").err, "another precision"));
}

TEST_CASE_FIXTURE(OnDevice, "a model keeps its weights, and loads them again or says why not") {
  for (const DeviceKind device : {DeviceKind::cpu, DeviceKind::cuda}) {
    const Options options{.device = device};
    const Path file = at("scale/model.safetensors");
    write_scaling(2);
    const Source replaced = resolve_source(at("scale"), options);
    open_model(replaced, options);
    write_scaling(3);
    CHECK(weight_of(*open_model(Source(replaced), options)) == 2);

    const Source truncated = resolve_source(at("scale"), options);
    const std::unique_ptr<Instance> model = open_model(truncated, options);
    fs::resize_file(file, 0);
    CHECK(weight_of(*model) == 3);
    const std::string error =
        error_of([&] { CHECK(weight_of(*open_model(truncated, options)) == 3); });
    CHECK(contains(error, "has changed since"));
  }
}

TEST_CASE_FIXTURE(OnDevice, "a bundle's weights are those that matched the checksum") {
  write_scaling(2);
  succeeds({"compile", "scale", "--bundle", "-o", "bundle"});
  const Source source = resolve_source(at("bundle"), {});
  const Plan plan = read_plan(source, {}).value();
  const WeightSource prepared = open_prepared_weights(source, false)(plan);
  const std::string name = weight_sizes(plan, kEveryRole).begin()->first;
  float value = 0;
  const auto read = [&] { prepared(name).read(0, std::as_writable_bytes(std::span(&value, 1))); };
  read();
  CHECK(value == 2);
  fs::resize_file(at("bundle/weights.bin"), 0);
  CHECK(contains(error_of(read), "weights.bin: the file has changed"));
}

}  // namespace
}  // namespace tinyfuse::testing
