// Checkpoints whose weights would give a wrong result: not finite, too many, or of another type.
#include <cmath>

#include "tests/cli/command.h"
#include "tests/text/hub/local_hub.h"

namespace tinyfuse::testing {
namespace {

namespace fs = std::filesystem;

struct Weighted : Cpu {
  void save() const {
    write_file(at("tiny/config.json"), config.dump());
    write_safetensors(at("tiny/model.safetensors"), weights);
  }
  void save_as(DType dtype) {
    for (auto& [name, tensor] : weights) tensor = convert(tensor, dtype);
    save();
  }
  void save_with(const std::string& name) const {
    Tensors more = weights;
    more[name] = Tensor::zeros(DType::f32, {2});
    write_safetensors(at("tiny/model.safetensors"), more);
  }
  json continuation(Words words = {"tiny"}) const {
    words.insert(words.begin(), {"generate", "-n", "3"});
    words.emplace_back("a");
    return result_of(words);
  }
  json dtype_of(Words words) const {
    words.insert(words.begin(), {"explain", "--dim", "tokens=1"});
    return result_of(words)["dtype"];
  }
  static json gpt2_graph() {
    const std::string text = read_file(TINYFUSE_SOURCE_DIR "/models/gpt2.json");
    return json::parse(read_graph({"gpt2.json", text}).whole_text.value_or(text));
  }
  // Puts the files of `tiny` on a hub, as owner/model.
  void publish(Hub& hub) {
    for (const auto& file : fs::directory_iterator(at("tiny")))
      hub.commits[hub.head][file.path().filename()] = read_file(file.path());
    variables["HF_ENDPOINT"] = hub.server.url();
    variables["HF_HUB_OFFLINE"] = "0";
    variables["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1";
    variables["HF_HUB_CACHE"] = hub.settings.cache;
  }

  const Words generate = {"generate", "tiny", "a"};
  const Words exporting = {"export", "tiny", "-o", "project"};
};

TEST_CASE_FIXTURE(Weighted, "a weight that is not finite is refused by the checkpoint's name") {
  const Tensors sound = weights;
  for (const auto& [dtype, value, spelled] :
       {std::tuple(DType::f32, double{NAN}, "NaN"), std::tuple(DType::f16, -HUGE_VAL, "-inf"),
        std::tuple(DType::bf16, HUGE_VAL, "inf")}) {
    weights = sound;
    weights.erase("ln_f.bias");
    weights["transformer.ln_f.bias"] = Tensor::zeros(dtype, {64});
    weights["transformer.ln_f.bias"].set(63, value);
    save();
    const Words parts = {"model.safetensors", R"("transformer.ln_f.bias" is not finite)",
                         fmt::format("element 63 is {}", spelled)};
    refuses(generate, parts);
    refuses(exporting, parts);
  }
}

TEST_CASE_FIXTURE(Weighted, "a weight that overflows f16 is refused, also once a norm is folded") {
  const Tensor& matrix = weights["h.0.mlp.c_fc.weight"];
  matrix.set(5, 1e5);
  save();
  refuses(exporting, {R"("h.0.mlp.c_fc.weight" reaches)", "overflows f16", "--dtype"});
  succeeds(generate);

  matrix.set(5, 300.0);
  weights["h.0.ln_2.weight"].set(0, 300.0);
  save();
  const Words parts = {R"("h.0.mlp.c_fc.weight" reaches 90000)", R"(with "h.0.ln_2.weight")"};
  refuses(exporting, parts);
  refuses({"export", "tiny", "-o", "project", "--quantize", "int8"}, parts);
  succeeds({"export", "tiny", "-o", "unfolded", "--disable", "fold_norms"});
  succeeds({"export", "tiny", "-o", "wider", "--dtype", "bf16"});
}

TEST_CASE_FIXTURE(Weighted, "an imported graph may store a mask with -inf, but no such matrix") {
  write_file(at("tiny/graph.json"), R"({"format": 1,
    "inputs": {"x": {"dtype": "f32", "shape": ["rows", 8]}},
    "weights": {"w": {"shape": [8, 3]}, "mask": {"shape": [3]}, "v": {"shape": [3, 1], "dtype": "f16"}},
    "nodes": [
      {"out": "scores", "op": "add", "in": [{"op": "matmul", "in": ["x", "w"]}, "mask"]},
      {"out": "p", "op": "cast", "in": [{"op": "softmax", "in": ["scores"]}], "dtype": "f16"},
      {"out": "y", "op": "matmul", "in": ["p", "v"]}],
    "outputs": ["y"]})");
  weights = {{"w", Tensor::zeros(DType::f32, {8, 3})},
             {"mask", Tensor::zeros(DType::f32, {3})},
             {"v", Tensor::zeros(DType::f32, {3, 1})},
             {"never read", Tensor::zeros(DType::f32, {})}};
  weights["mask"].set(0, -HUGE_VAL);
  weights["v"].set(2, 6.0);
  save();
  const Words run = {"run", "tiny", "--input", "x.safetensors", "-o", "y"};
  succeeds(run);
  CHECK(as_double(read_safetensors(at("y")).at("y").get(0)) == 3);
  succeeds(exporting);

  weights["v"].set(2, 7e4);
  save();
  refuses(run, {R"("v" reaches 70000, which overflows f16)"});
  weights["v"] = Tensor::zeros(DType::f16, {3, 1});
  weights["v"].set(2, -HUGE_VAL);
  save();
  refuses(run, {R"("v" is not finite)"});
}

TEST_CASE_FIXTURE(Weighted, "a language model is bf16 if its weights or its config say so") {
  CHECK(dtype_of({"tiny"}) == "f16");
  SUBCASE("by a config of transformers 4") { config["torch_dtype"] = "bfloat16"; }
  SUBCASE("by a config of transformers 5, with no weights at hand") {
    config["dtype"] = "bfloat16";
    fs::remove(at("tiny/model.safetensors"));
  }
  SUBCASE("by its weights, whatever the config says") {
    config["dtype"] = "float32";
    save_as(DType::bf16);
    CHECK(dtype_of({"tiny", "--arch", "sm_75"}) == "bf16");
    CHECK(succeeds({"generate", "tiny", "a", "-n", "1", "--device", "cpu"}).err.empty());
  }
  write_file(at("tiny/config.json"), config.dump());
  CHECK(dtype_of({"tiny"}) == "bf16");
  CHECK(dtype_of({"tiny", "--dtype", "f16"}) == "f16");
}

TEST_CASE_FIXTURE(Weighted, "a hub model's weights decide its type as soon as they are fetched") {
  save_as(DType::bf16);
  Hub hub;
  publish(hub);
  succeeds({"export", "owner/model", "-o", "project"});
  succeeds({"export", "tiny", "-o", "expected", "--dtype", "bf16"});
  CHECK(read_file(at("project/weights.bin")) == read_file(at("expected/weights.bin")));
  CHECK(dtype_of({"owner/model"}) == "bf16");
}

TEST_CASE_FIXTURE(Weighted, "a tensor that the graph does not read is refused by its name") {
  for (const char* name : {"h.1.ln_1.weight", "transformer.h.1.attn.c_attn.bias", "lm_head.bias",
                           "score.weight", "h.0.attn.c_attn.lora_A.weight"}) {
    save_with(name);
    refuses(generate, {"model.safetensors", "1 tensor that", name, "ignored_weights"});
  }
  refuses(exporting, {"lora_A"});

  json index;
  for (const auto& entry : weights) index["weight_map"][entry.first] = "shard";
  write_file(at("tiny/model.safetensors.index.json"), index.dump());
  fs::rename(at("tiny/model.safetensors"), at("tiny/shard"));
  refuses(generate, {"index.json", "lora_A"});
}

TEST_CASE_FIXTURE(Weighted, "layers are left out only by --set, and not by a config") {
  const json expected = continuation();
  for (const auto& [name, tensor] : Tensors(weights)) {
    if (name.starts_with("h.0.")) weights["h.1." + name.substr(4)] = tensor;
  }
  save();
  refuses(generate, {"12 tensors", "h.1.attn.c_attn.bias", "and 6 more"});
  refuses({"generate", "tiny", "a", "--set", "layer_norm_epsilon=0.1"}, {"12 tensors"});
  config["n_layer"] = 2;
  save();
  CHECK(continuation({"tiny", "--set", "n_layer=1"}) == expected);
}

TEST_CASE_FIXTURE(Weighted, "a graph lists what is harmless, and one of 0.1 has no list") {
  const json expected = continuation();
  json graph = gpt2_graph();
  graph["ignored_weights"] = {"probe.*"};
  write_file(at("tiny/graph.json"), graph.dump());
  save_with("transformer.probe.weight");
  CHECK(continuation() == expected);
  save_with("h.0.attn.bias");
  refuses(generate, {"h.0.attn.bias"});

  graph.erase("ignored_weights");
  write_file(at("tiny/graph.json"), graph.dump());
  for (const char* name : {"h.0.attn.bias", "h.0.attn.masked_bias", "pooler.dense.weight"}) {
    save_with(name);
    CHECK(continuation() == expected);
  }
  for (const char* name : {"h.1.ln_1.weight", "lm_head.bias"}) {
    save_with(name);
    refuses(generate, {name});
  }
}

TEST_CASE_FIXTURE(Weighted, "a cached model opens though the hub cannot be asked for an adapter") {
  const json expected = continuation();
  Hub hub;
  publish(hub);
  hub.open().fetch("model.safetensors");
  hub.tamper = [](const Request& request, Response& response) {
    if (request.path.ends_with("adapter_config.json")) response = {403};
  };
  CHECK(continuation({"owner/model"}) == expected);
}

TEST_CASE_FIXTURE(Weighted, "the file that transformers_weights names is the one that is read") {
  const json stale = continuation();
  weights["ln_f.bias"].set(0, 9.0);
  write_safetensors(at("tiny/tuned.safetensors"), weights);
  const json expected = continuation({"tiny/tuned.safetensors"});
  REQUIRE(expected != stale);
  json index;
  for (const auto& entry : weights) index["weight_map"][entry.first] = "tuned.safetensors";
  write_file(at("tiny/tuned.safetensors.index.json"), index.dump());
  const auto name = [&](const char* file) {
    config["transformers_weights"] = file;
    write_file(at("tiny/config.json"), config.dump());
  };
  name("absent.safetensors");
  refuses(generate, {"no absent.safetensors", "transformers_weights"});
  name("../x.safetensors");
  refuses(generate, {"inside the checkpoint"});
  name("tuned.safetensors");
  CHECK(continuation() == expected);
  CHECK(continuation({"tiny/model.safetensors"}) == stale);
  refuses({"explain", "tiny", "--html", "tiny/tuned.safetensors"}, {"a file of the model"});
  name("tuned.safetensors.index.json");
  Hub hub;
  publish(hub);
  CHECK(continuation({"owner/model"}) == expected);
}

}  // namespace
}  // namespace tinyfuse::testing
