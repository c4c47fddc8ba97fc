// The graphs in models/ honour each config key as transformers does, or refuse it by name.
#include "engine/run/cpu_instance.h"
#include "tests/ir/read/reading.h"
#include "tests/models/recorded.h"

namespace tinyfuse::testing {
namespace {

using Names = std::vector<std::string>;

constexpr double kBound = 5e-5;

TEST_CASE("small models on the CPU give the outputs of transformers") {
  const json cases = recorded();
  int checked = 0;
  for (const auto& item : cases.items()) {
    const json& expected = item.value();
    if (!expected.contains("config")) continue;
    INFO(item.key());
    CpuInstance model(prepare_for_cpu(graph_for(expected["config"]).graph, {}), weight_for);
    if (expected.contains("ids")) {
      check_cached(model, expected, kBound);
    } else {
      check_encoder(model, expected, kBound);
    }
    ++checked;
  }
  CHECK(checked > 10);
}

TEST_CASE("what a graph cannot compute is refused by name") {
  const auto check = [](const char* type, const std::string& keys, const std::string& part) {
    json config = json::parse("{" + keys + "}");
    config.update({{"model_type", type}, {"n_layer", 2}});
    config.emplace("num_hidden_layers", 2);
    check_error([&] { graph_for(config); }, part);
  };
  check("llama", R"("rope_scaling": {"type": "linear"})", "rope.factor = null");
  check("qwen2", R"("rope_parameters": {"rope_type": "proportional"})", "rope_type = \"propor");
  check("phi3", R"("rope_scaling": {"type": "longrope", "short_factor": [1]})", "short_factor");
  check("phi3", R"("use_long_factor": true)", "only LongRoPE");
  check("phi3", R"("auto_map": {"AutoModelForCausalLM": "own.Model"})", "own.Model");
  check("gpt_neox", R"("rotary_pct": 0.1)", "rotary_size = 9");
  check("mistral", R"("sliding_window": 0)", "sliding_window");
  check("smollm3", R"("sliding_window": 4, "layer_types": ["sliding_attention"])", "use_sliding");
  check("gemma3_text", R"("attn_logit_softcapping": 50.0)", "attn_logit_softcapping = 50");
  check("gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention");
  check("gemma3_text", R"("hidden_activation": "mish")", R"("mish")");
  check("gemma3_text", R"("rope_parameters": {"rope_theta": 5.0})", "for each type of layer");
  check("gemma3", R"("text_config": {"final_logit_softcapping": 30.0})", "final_logit_softcapping");
  check("llama", R"("rope_scaling": {"rope_type": "llama3"})", "factor = null");
  check("llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor = 0.5");
  check("llama", R"("hidden_act": "mish")", R"(hidden_act = "mish")");
  check("llama", R"("num_key_value_heads": 5)", "kv_heads = 5");
  check("llama", R"("head_dim": 7)", "head_size = 7");
  check("llama", R"("is_causal": false)", "is_causal = false");
  check("qwen2", R"("layer_types": ["full_attention"])", "layer_types needs an item for each");
  check("qwen2", R"("layer_types": ["linear_attention", ""])", R"("linear_attention")");
  check("qwen2", R"("layer_types": ["sliding_attention"])", "use_sliding_window");
  check("gpt2", R"("add_cross_attention": true)", "add_cross_attention = true");
  check("gpt2", R"("is_causal": false)", "is_causal = false");
  check("gpt2", R"("num_hidden_layers": 3)", "n_layer = 2, num_hidden_layers = 3");
  check("gpt2", R"("hidden_size": 96)", "hidden_size = 96");
  check("gpt2", R"("num_attention_heads": 6)", "num_attention_heads = 6");
  check("gpt2", R"("max_position_embeddings": 8)", "max_position_embeddings = 8");
  for (const char* type : {"gpt2", "llama", "bert"}) {
    check(type, R"("auto_map": {"AutoModel": "own.Model"})", "own.Model");
  }
  check("gpt2", R"("architectures": ["GPT2ForTokenClassification"])", "ForTokenClassification");
  check("qwen2", R"("architectures": ["Qwen2ForQuestionAnswering"])", "ForQuestionAnswering");
  check("modernbert", R"("rope_scaling": {"type": "linear", "factor": 2.0})", "does not scale");
  check("roberta", R"("is_decoder": true)", "is_decoder = true");
  check("llama", R"("auto_map": {"AutoModelForCausalLM": "own.Model"})", "own.Model");
  check("bert", R"("is_causal": true)", "is_causal = true");
  check("bert", R"("position_embedding_type": "relative_key")", R"("relative_key")");
  check("bert", R"("is_decoder": true)", "is_decoder = true");
  check("bert", R"("add_cross_attention": true)", "add_cross_attention = true");
}

TEST_CASE("LongRoPE's context ends where transformers changes its factors") {
  const auto longest = [](const char* name) {
    const Graph graph = graph_for(recorded().at(name).at("config")).graph;
    return range_of(inputs_of(graph)[0].type.shape[1]).max;
  };
  CHECK(longest("phi3 with longrope") == 32);
  CHECK(longest("phi3 past its trained context") == 64);
}

TEST_CASE("weights go by the names that checkpoints give them") {
  const auto names = [](const char* type, const char* weight) {
    return graph_for({{"model_type", type}, {"num_hidden_layers", 1}}).weight_names.at(weight);
  };
  CHECK(names("llama", "norm.weight") == Names{"model.norm.weight", "norm.weight"});
  CHECK(names("bert", "embeddings.LayerNorm.weight").back() == "embeddings.LayerNorm.gamma");
  CHECK(names("bert", "embeddings.LayerNorm.bias") ==
        Names{"bert.embeddings.LayerNorm.bias", "embeddings.LayerNorm.bias",
              "bert.embeddings.LayerNorm.beta", "embeddings.LayerNorm.beta"});
}

}  // namespace
}  // namespace tinyfuse::testing
