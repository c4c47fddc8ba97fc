// Checkpoints that are already quantized: their parts, their values, and what is refused.
#include "tests/cli/quantized.h"

#include "engine/load/build.h"
#include "engine/load/encodings.h"
#include "engine/load/open_checkpoint.h"
#include "engine/weights/weights.h"
#include "tests/cli/adapters.h"

namespace tinyfuse::testing {
namespace {

std::string compressed(const std::string& format, const std::string& weights) {
  return fmt::format(
      R"({{"quant_method": "compressed-tensors", "format": "{}", "ignore": ["re:.*head"],
           "sparsity_config": {{}}, "transform_config": {{}},
           "config_groups": {{"group_0": {{"targets": ["Linear"], "weights": {{{}}}}}}}}})",
      format, weights);
}

const Recipe kPacked = {
    compressed("pack-quantized",
               R"("num_bits": 4, "group_size": 8, "symmetric": false, "actorder": "group")"),
    "packed",
    Code::int4,
    8,
    true,
    true};
const Recipe kBlocks = {R"({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]})",
                        "blocks",
                        Code::fp8,
                        32,
                        false,
                        false,
                        16};

std::vector<Recipe> every_recipe() {
  using enum Code;
  const auto gptq = [](const std::string& more) {
    return R"({"quant_method": "gptq", )" + more + "}";
  };
  const std::string fp8_type = R"("type": "float", "strategy": )";
  return {
      kGptq,
      {gptq(R"("group_size": 32, "desc_act": true, "sym": false)"), "gptq", int4, 32, true, true},
      {gptq(R"("bits": 8, "group_size": -1, "sym": false)"), "gptq", int8, 76, true},
      {gptq(R"("bits": 8, "group_size": 8, "format": "gptq_v2")"), "gptq_v2", int8, 8, true, true},
      {gptq(R"("group_size": 32, "checkpoint_format": "gptq_v2")"), "gptq_v2"},
      {gptq(R"("dynamic": {"-:x": {}, "+:.*": {"bits": 8, "group_size": 16}})"), "gptq", int8, 16},
      {R"({"quant_method": "awq", "version": "GEMM", "group_size": 8})", "awq", int4, 8, true},
      kPacked,
      {compressed("pack-quantized", R"("num_bits": 4, "strategy": "group", "group_size": 32)"),
       "packed"},
      {compressed("pack-quantized", R"("strategy": "channel", "symmetric": false)"), "packed", int8,
       76, true},
      {compressed("int-quantized", R"("strategy": "channel")"), "bytes", int8, 76},
      {compressed("naive-quantized", R"("num_bits": 4, "group_size": 32)"), "bytes", int4, 32,
       true},
      {compressed("float-quantized", fp8_type + R"("tensor")"), "bytes", fp8, 76, false, false, 76},
      {compressed("float-quantized", fp8_type + R"("block", "block_structure": [8, 16])"), "bytes",
       fp8, 16, false, false, 8},
      {R"({"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": {
            "a": {"format": "pack-quantized", "weights": {"num_bits": 4, "group_size": 32}},
            "b": {"weights": null, "input_activations": {}},
            "c": {"format": "float-quantized", "weights": {"type": "float", "strategy": "channel"}}}})",
       "bytes", fp8, 76},
      kBlocks,
      {R"({"quant_method": "fp8", "activation_scheme": "static"})", "bytes", fp8, 76, false, false,
       76},
  };
}

bool are_equal(const Tensor& a, const Tensor& b) {
  return a.type() == b.type() && std::memcmp(a.data.get(), b.data.get(), a.bytes()) == 0;
}

Tensor load_named(const Weights& weights, const std::string& name) {
  return weights(Node{.op = Op::weight, .type = {DType::f32, {}}, .name = name});
}

struct Quantized : WithQuantized<Cpu> {
  Source source(const Options& options = {}) const {
    return resolve_source(at("quantized"), options);
  }

  // What is wrong once `change` has been made to a sound checkpoint.
  void check_refused(const Recipe& recipe, const std::function<void()>& change,
                     const std::string& part) {
    write_two_layers(recipe);
    change();
    save();
    const std::string error = error_of([&] { load_weights(source()); });
    CHECK_MESSAGE(contains(error, part), error);
  }
};

TEST_CASE_FIXTURE(Quantized, "each quantized format gives its encoding, its parts and its values") {
  for (const Recipe& recipe : every_recipe()) {
    INFO(recipe.settings);
    const MadeUpWeight made = write_two_layers(recipe);
    const Source model = source();
    const StoredEncodings encodings = compile_options(model, {}, std::nullopt).encodings;
    const Weights loaded = open_weights(model);
    CHECK(loaded.stored.empty());  // so no file's bytes are sent to a GPU as floats
    for (const auto& [name, values] : weights) CHECK(are_equal(load_named(loaded, name), values));
    for (const auto& [name, type] : weight_types(model.graph(), encodings))
      CHECK(load_named(loaded, name).type() == type);
    // Only GPTQ and AWQ have groups along the inputs of a weight that is [inputs, outputs].
    REQUIRE(encodings.size() == (stored.contains("conv.qweight") ? 2 : 1));
    for (const auto& [name, encoding] : encodings) {
      CHECK(encoding.code == recipe.code);
      CHECK(encoding.depth_axis == (name == "conv.weight" ? 0 : 1));
      CHECK(encoding.group == recipe.group);
      CHECK(encoding.has_zeros == recipe.has_zeros);
      CHECK(encoding.order == encodings.begin()->second.order);
      REQUIRE(encoding.order.empty() != recipe.is_shuffled);
      const auto check_part = [&, &name = name](const char* part, DType dtype, int64_t width,
                                                auto element) {
        CHECK(are_equal(load_named(loaded, name + part),
                        MadeUpWeight::matrix(dtype, 20, width, element)));
      };
      check_part("#codes", DType::i8, 76,
                 [&](auto n, auto j) { return made.code(n, made.order[j]); });
      check_part("#scales", DType::f32, made.groups,
                 [&](auto n, auto g) { return made.scale(n, g); });
      if (recipe.has_zeros)
        check_part("#zeros", DType::f32, made.groups,
                   [&](auto n, auto g) { return made.zero(n, g); });
      if (!recipe.is_shuffled) continue;
      const Tensor order = load_named(loaded, encoding.order);
      CHECK(std::ranges::equal(made.order, std::span(order.as<int32_t>(), order.count())));
    }
  }
}

TEST_CASE_FIXTURE(Quantized,
                  "random weights ignore a quantized config, and fit a plan's encodings") {
  write_two_layers(every_recipe()[1]);
  CHECK(encodings_of(source({.weights = "random"})).empty());
  const Source model = source();
  const StoredEncodings encodings = encodings_of(model);
  const Weights random = random_weights(model.graph(), encodings);
  for (const auto& [name, type] : weight_types(model.graph(), encodings))
    CHECK(load_named(random, name).type() == type);
  const auto element = [&](const std::string& name, int64_t offset) {
    return as_double(load_named(random, name).get(offset));
  };
  for (const int64_t j : {0, 40, 75}) {  // of output 2
    const auto k = static_cast<int64_t>(element(encodings.at("conv.weight").order, j));
    const double code =
        element("conv.weight#codes", 152 + j) - element("conv.weight#zeros", 6 + j / 32);
    CHECK(element("conv.weight", k * 20 + 2) ==
          doctest::Approx(code * element("conv.weight#scales", 6 + j / 32)));
  }
}

TEST_CASE_FIXTURE(Quantized, "a quantized config is refused by the setting that is not followed") {
  const auto check = [&](const Recipe& recipe, const char* patch, const std::string& part) {
    check_refused(
        recipe, [&] { settings.merge_patch(json::parse(patch)); }, part);
  };
  check(kGptq, R"({"quant_method": "bitsandbytes"})", R"(quant_method = "bitsandbytes")");
  check(kGptq, R"({"quant_method": null, "load_in_8bit": true})", "bitsandbytes");
  check(kGptq, R"({"bits": 3})", "bits = 3");
  check(kGptq, R"({"dynamic": {"+:x": {"bits": 2}}})", R"("+:x": bits = 2)");
  json many;
  for (int i = 0; i <= 10'000; ++i) many["dynamic"][std::to_string(i)] = json::object();
  check(kGptq, many.dump().c_str(), "dynamic is over the limit of 10000");
  check(kGptq, R"({"group_size": 0})", "group_size must be positive");
  check(kGptq, R"({"checkpoint_format": "marlin"})", "marlin");
  check(kGptq, R"({"is_marlin_format": true})", "is_marlin_format");
  check(kGptq, R"({"rotation": "hadamard"})", "hadamard");
  check(kGptq, R"({"pack_dtype": "int16"})", "int16");
  check(kGptq, R"({"quant_method": "awq", "version": "gemv"})", "gemv");
  check(kGptq, R"({"quant_method": "awq", "backend": "llm-awq"})", "llm-awq");
  check(kGptq, R"({"quant_method": "awq", "zero_point": false})", "zero_point");
  check(kGptq, R"({"quant_method": "awq", "bits": 8})", "bits = 8");
  check(kPacked, R"({"format": "nvfp4-pack-quantized"})", "nvfp4");
  check(kPacked, R"({"sparsity_config": {"format": "sparse-24-bitmask"}})", "sparse-24-bitmask");
  check(kPacked, R"({"transform_config": {"u": {"type": "hadamard"}}})", "transform_config");
  check(kPacked, R"({"config_groups": {"group_0": {"weights": {"type": "float"}}}})", "fp4");
  check(kBlocks, R"({"fmt": "e5m2"})", "e5m2");
  check(kBlocks, R"({"weight_scale_semantics": "inverse"})", "weight_scale_semantics");
  check(kBlocks, R"({"weight_block_size": [128]})", "two positive sizes");
}

TEST_CASE_FIXTURE(Quantized, "a quantized weight's missing, misshapen or damaged part is named") {
  for (const char* part : {"qweight", "qzeros", "scales"}) {
    const std::string name = std::string("linear.") + part;
    check_refused(
        kGptq, [&] { stored.erase(name); }, "lacks its tensor " + in_quotes(name));
    check_refused(
        kGptq, [&] { --stored[name].shape[1]; }, in_quotes(name) + " is ");
  }
  for (const char* name : {"conv.weight_zero_point", "conv.weight_g_idx"})
    check_refused(
        kPacked, [&] { stored.erase(name); }, "lacks its tensor " + in_quotes(name));
  check_refused(
      kPacked, [&] { stored["linear.weight_shape"].set(1, 75.0); }, "it is [20, 75]");
  for (const double group : {-1, 1, 3})
    check_refused(
        kGptq, [&] { stored["conv.g_idx"].set(5, group); }, "into groups 0 to 2");
  check_refused(
      kGptq, [&] { settings["group_size"] = 16; }, "does not fit 20 outputs and 76 inputs");
  check_refused(
      kGptq, [&] { settings["dynamic"]["x"]["group_size"] = 30; }, "cannot tell apart");
  check_refused(
      kGptq, [&] { stored["conv.scales"].set(7, HUGE_VAL); }, "not finite at its element 7");
  check_refused(
      kBlocks, [&] { stored["linear.weight"].set(9, -1.0); }, "not finite at its element 9");
  check_refused(
      every_recipe()[11], [&] { stored["linear.weight"].set(9, 8.0); }, "beyond the 4 bits");
  for (const char* format : {"F8_E5M2", "F8_E4M3FNUZ", "I8"})
    check_refused(
        kBlocks, [&] { byte_format = format; }, format);
  for (const Recipe& recipe : {kGptq, kPacked, kBlocks})
    check_refused(
        recipe, [&] { settings = nullptr; }, "no config.json with a quantization_config");
  check_refused(
      kBlocks, [&] { settings = json::parse(kGptq.settings); }, "no such tensors");
}

TEST_CASE_FIXTURE(Quantized,
                  "a quantized checkpoint may hold activations' scales and idle biases") {
  const auto add = [&](const char* name, float value) {
    return [=, this] { stored[name] = random_floats(name, DType::f32, {20}, value, 0); };
  };
  for (const char* name : {"linear.input_scale", "attention.k_scale"})
    check_refused(kBlocks, add(name, 1), "no error");
  check_refused(kGptq, add("linear.bias", 0), "no error");
  for (const char* name : {"linear.bias", "mlp.act.scales", "linear.weight_global_scale"})
    check_refused(kGptq, add(name, 1), "does not read");
}

TEST_CASE_FIXTURE(Quantized, "the hash of a quantized weight covers each of its parts") {
  std::set<std::string> hashes;
  for (const char* part : {"", "qweight", "qzeros", "scales", "g_idx"}) {
    write_two_layers(every_recipe()[1]);
    if (const auto found = stored.find(std::string("linear.") + part); found != stored.end())
      std::reverse(found->second.as<int32_t>(), found->second.as<int32_t>() + 9);
    save();
    hashes.insert(open_checkpoint(source())->find_stored({"linear.weight"})->hash());
  }
  CHECK(hashes.size() == 5);
}

using QuantizedGpt2 = WithQuantized<WithAdapter<Cpu>>;
TEST_CASE_FIXTURE(QuantizedGpt2,
                  "a quantized GPT-2 generates as its values do, with an adapter too") {
  quantize("h.0.attn.c_proj.", {kGptq, 64, 64}, true);
  quantize("h.0.mlp.c_fc.", {kGptq, 256, 64}, true);
  quantize("lm_head.", {kGptq, 257, 64}, false);
  save();
  const auto generate = [&](const char* model, const Words& more) {
    Words words = {"generate", model, "hello", "-n", "4", "--tokenizer", "tiny"};
    words.insert(words.end(), more.begin(), more.end());
    return result_of(words);
  };
  const Words adapted = {"--adapter", "lora"};
  for (const Words& more : {Words{}, adapted, Words{"--set", "tie_word_embeddings=true"}})
    check_same_completion(generate("quantized", more), generate("plain", more));
  CHECK(generate("quantized", {})["logprobs"] != generate("quantized", adapted)["logprobs"]);
  CHECK(keys_of(encodings_of(resolve_source(at("quantized"), {}))).size() == 3);
  CHECK(keys_of(encodings_of(resolve_source(at("quantized"), {.adapter = at("lora")}))).size() ==
        2);

  config["n_layer"] = 2;
  quantize("h.1.mlp.c_fc.", {kGptq, 256, 64}, true);
  save();
  generate("quantized", {"--set", "n_layer=1"});
  config["n_layer"] = 1;
  save();
  refuses({"explain", "quantized"}, {"does not read", "h.1.mlp.c_fc.qweight"});
  config["tie_word_embeddings"] = true;
  save();
  refuses({"explain", "quantized"}, {"lm_head.weight is not the embedding table"});
}

}  // namespace
}  // namespace tinyfuse::testing
