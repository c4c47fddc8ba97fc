// Loads a model's folder and runs it on the CPU: a checkpoint, an adapter, a plan or a bundle. The
// bytes are a JSON object of its files by name, so that a change to any of them stays well-formed.
#include <cstdlib>

#include "engine/load/manifest.h"
#include "engine/model/loaded_model.h"
#include "engine/package/bundle.h"
#include "engine/package/plan_folder.h"
#include "runtime/weights/checkpoint.h"
#include "support/hash.h"
#include "tests/libfuzzer/harness.h"
#include "tests/testing.h"

namespace tinyfuse::harness {
namespace {

constexpr double kMostElements = 1 << 16;  // of one tensor, so that a run is short

constexpr const char* kTokenizer = R"("vocab.txt": "[UNK]\n[CLS]\n[SEP]\na\n##b\n")";

constexpr const char* kLanguageModel = R"json(
"graph.json": {"format": 1, "model_type": "toy", "import": ["parts/head.json", "parts/sizes.json"],
  "config": {"tie_word_embeddings": true},
  "inputs": {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}},
  "symbols": {"tokens": {"min": 1, "max": 16}},
  "weights": {"words.weight": {"shape": [8, "width"]}, "up.weight": {"shape": ["width", 8]}},
  "nodes": [{"out": "x", "op": "matmul", "in": [{"op": "gather", "in": ["words.weight", "ids"]},
                                                {"op": "transpose", "in": ["up.weight"]}]},
            {"out": "logits", "op": "head", "in": ["x", "words.weight"], "module": ""}],
  "outputs": ["logits"]},
"parts/sizes.json": {"format": 1, "config": {"half": 4}, "let": {"width": "2 * half"},
  "require": {"half > 0": "no"}, "ignored_weights": ["old.*"]},
"parts/head.json": {"format": 1, "import": "sizes.json", "functions": {
  "own": {"weights": {"lm_head.weight": {"shape": [8, 8]}}, "return": "lm_head.weight"},
  "head": {"in": ["x", "t"], "return": {"op": "matmul", "in": ["x", {"op": "transpose", "in": [
    {"op": "choose", "on": "tie_word_embeddings",
     "cases": {"true": "t", "false": {"op": "own", "module": ""}}}]}]}}}})json";

constexpr const char* kAdapter = R"(
"config.json": {"eos_token_id": 9, "transformers_weights": "model.safetensors.index.json"},
"generation_config.json": {"bos_token_id": 1, "eos_token_id": [2, -1]},
"model.safetensors.index.json": {"weight_map":
  {"words.weight": "1.safetensors", "up.weight": "2.safetensors"}},
"1.safetensors": {"words.weight": ["BF16", [8, 8], [60]], "old.a": ["I64", [], [0]]},
"2.safetensors": {"up.weight": ["F32", [8, 8], [60]]},
"adapter_config.json": {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_rslora": true,
  "rank_pattern": {"wor.*": 1}, "alpha_pattern": {"up": 0.5}, "init_lora_weights": "eva",
  "use_dora": false, "base_model_name_or_path": "owner/base", "revision": "main"},
"adapter_model.safetensors": {"base_model.model.up.lora_A.weight": ["F16", [2, 8], [60]],
  "base_model.model.up.lora_B.weight": ["F32", [8, 2], [60]],
  "words.lora_embedding_A": ["F32", [1, 8], [60]], "words.lora_embedding_B": ["F32", [8, 1], [9]],
  "words.base_layer.weight": ["F32", [8, 8], [1]],
  "lm_head.modules_to_save.weight": ["F16", [8, 8], [2]]})";

constexpr const char* kSentenceEncoder = R"(
"graph.json": {"format": 1, "import": "lib/tasks.json",
  "inputs": {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}},
  "symbols": {"batch": {"min": 1}, "tokens": {"min": 1, "max": 16}},
  "weights": {"w": {"shape": [8, 4]}}, "nodes": [{"out": "x", "op": "gather", "in": ["w", "ids"]}],
  "task": {"name": "task_name", "return": {"op": "sentence_embedding", "in": ["x"]}},
  "outputs": ["x"]},
"config.json": {}, "tokenizer_config.json": {"model_max_length": 8},
"modules.json": [{"type": "sentence_transformers.models.Transformer", "path": ""},
  {"type": "sentence_transformers.models.Pooling", "path": "1"},
  {"type": "sentence_transformers.models.Normalize", "path": "2"}],
"1/config.json": {"pooling_mode_cls_token": false, "pooling_mode_lasttoken": true,
  "include_prompt": true},
"sentence_bert_config.json": {"max_seq_length": 6, "do_lower_case": true,
  "modality_config": {"text": {"method": "forward"}}},
"config_sentence_transformers.json": {"default_prompt_name": "q", "prompts": {"q": "a "},
  "truncate_dim": 2, "pooling_mode": "max"})";

constexpr const char* kPlan = R"(
"graph.json": {"format": 1, "inputs": {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}},
  "config": {"n": 2}, "symbols": {"tokens": {"min": 1, "max": 16}},
  "weights": {"w": {"shape": [8, "n"]}},
  "nodes": [{"out": "logits", "op": "gather", "in": ["w", "ids"]}], "outputs": ["logits"]},
"manifest.json": {"format": 1, "set": {"n": "8"}, "weights": "random",
  "tokenizer": {"hub": "owner/model", "commit": "0123456789012345678901234567890123456789"},
  "options": {"arch": "sm_90a", "tier": "wgmma", "dtype": "bf16", "max_batch": 2, "max_context": 8,
    "disable": [], "schedule": "persistent", "quantize": "fp8", "cache_dtype": "fp8",
    "tile": {"a": "64x64"}, "multiprocessors": 4, "encodings":
    {"w": {"code": "int4", "group": 4, "zeros": true, "transposed": false, "order": "w#order"}}},
  "other_targets": [{"arch": "sm_80", "tier": "mma", "dtype": null, "max_batch": 1,
    "max_context": null}]})";

std::string folder_of(const std::string& files) {
  // No input grows longer than the longest seed.
  return to_line(parse_json(fmt::format("{{{}, {}}}", kTokenizer, files))) + std::string(500, ' ');
}

std::string quantized(const char* config, const char* tensors) {
  return folder_of(fmt::format(R"({}, "config.json": {{"quantization_config": {}}},
      "model.safetensors": {{"words.weight": ["F32", [8, 8], [60]], {}}})",
                               kLanguageModel, config, tensors));
}

std::string built_in(const char* config) {
  return folder_of(fmt::format(R"("config.json": {{{}, "vocab_size": 8, "hidden_size": 4,
      "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1,
      "max_position_embeddings": 16}})",
                               config));
}

// Version 0.1 wrote it, so its weights are migrated. Of its plan, only the work on those is read.
std::string old_bundle() {
  const auto saved = [](const char* name) { return read_file(Path(TINYFUSE_OLD_BUNDLE) / name); };
  Json manifest = parse_json(saved("manifest.json"));
  std::erase_if(std::get<Json::Object>(manifest.value),
                [](const Json::Member& member) { return member.key == "checksums"; });
  return folder_of(fmt::format(
      R"("manifest.json": {}, "graph.json": {}, "plan.json": {{"format": 1, "weights": {}}},
         "weights.json": {}, "weights.bin": {})",
      to_line(manifest), saved("graph.json"), to_line(parse_json(saved("plan.json"))["weights"]),
      saved("weights.json"), saved("weights.bin").size()));
}

size_t checked_count(double count) {
  if (count < 0 || count > kMostElements) fail("it would take long");
  return static_cast<size_t>(count);
}

// Each tensor is its type, its shape, and bytes to repeat.
std::string safetensors_of(const Json& tensors) {
  Json::Object header;
  std::string data;
  for (const auto& [name, tensor] : tensors.object("a file")) {
    const Json::List& parts = tensor.list("a tensor");
    if (parts.size() != 3 || parts[2].list("its bytes").empty()) fail("a tensor has three parts");
    const std::string& type = parts[0].text("its type");
    double count = type.ends_with("64") ? 8 : type.ends_with("32") ? 4 : 1 + type.ends_with("16");
    for (const Json& size : parts[1].list("its shape"))
      count = static_cast<double>(checked_count(count * size.number().value_or(0)));
    const Json::List& bytes = parts[2].list("its bytes");
    const size_t start = data.size();
    for (size_t i = 0; i < checked_count(count); ++i)
      data += static_cast<char>(bytes[i % bytes.size()].integer("a byte"));
    header.emplace_back(name, Json::Object{{"dtype", type},
                                           {"shape", parts[1]},
                                           {"data_offsets", std::vector{start, data.size()}}});
  }
  const std::string text = to_line({header});
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + text + data;
}

// A manifest gets the right checksums, which would otherwise hide all that is behind them.
Files files_of(const Json& folder) {
  Files files;
  for (const auto& [name, content] : folder.object("the folder")) {
    if (!is_inside_folder(name)) fail("the file is outside the folder");
    const auto* text = content.get_if<std::string>();
    files[name] = text                             ? *text
                  : name.ends_with(".safetensors") ? safetensors_of(content)
                  : content.number() ? std::string(checked_count(content.number().value_or(0)), '<')
                                     : to_line(content);
  }
  if (const Json* manifest = folder.find(plan_file::kManifest)) {
    Files checksums = {{plan_file::kManifest, manifest_checksum(*manifest)}};
    for (const auto& [name, bytes] : files) checksums.try_emplace(name, hash_hex(bytes));
    Json::Object members = manifest->object("the manifest");
    members.emplace_back("checksums", checksums);
    files[plan_file::kManifest] = to_line({members});
  }
  return files;
}

void refuse_large(const Graph& graph) {
  if (graph.size() > 1000) fail("it would take long");
  for (const Node& node : graph.nodes) {
    double count = 1;
    for (const Size& size : node.shape())
      count *= static_cast<double>(std::max<int64_t>(range_of(size).min, 1));
    checked_count(count);
  }
}

void read_bundle(const Source& source, const Options& options) {
  read_plan(source, options);
  const PreparedWeights prepared = open_prepared_weights(source);
  CompileOptions chosen = compile_options(source, options);
  chosen.scores = chosen.forwards = false;  // which would take as long again
  const Plan plan = build(source, chosen).plan;
  WeightPacker().add(plan, prepared(plan));
}

void run(const Source& source, const Options& options) {
  LoadedModel model(source, options, {.encode = true});
  const std::vector<TextItem> texts = {{"ab a é"}, {"a", "ab"}};
  if (!source.loaded.task) {
    FullOptions settings;
    settings.max_tokens = 2;
    model.generate(std::vector<int32_t>{3, 4}, settings, {});
  } else if (source.loaded.task->kind == Task::embed) {
    std::vector<float> rows(texts.size() * model.encoder("embed").settings().width);
    model.embed({texts}, rows);
  } else {
    model.classify({std::span(texts).first(1)});
    if (model.encoder("classify").settings().width == 1) model.relevance({texts});
  }
}

}  // namespace

std::vector<std::string> seeds() {
  return {folder_of(fmt::format("{}, {}", kLanguageModel, kAdapter)),
          quantized(R"({"quant_method": "gptq", "bits": 4, "group_size": 4, "desc_act": true,
                    "format": "gptq_v2", "dynamic": {"a": {"bits": 8}}})",
                    R"("up.qweight": ["I32", [1, 8], [7]], "up.qzeros": ["I32", [2, 1], [1]],
                   "up.scales": ["F16", [2, 8], [60]], "up.bias": ["F16", [8], [0]],
                   "up.g_idx": ["I32", [8], [1, 0, 0, 0, 0, 0, 0, 0]])"),
          quantized(R"({"quant_method": "awq", "group_size": -1, "version": "GEMM"})",
                    R"("up.qweight": ["I32", [8, 1], [7]], "up.qzeros": ["I32", [1, 1], [1]],
                   "up.scales": ["BF16", [1, 8], [60]])"),
          quantized(R"({"quant_method": "compressed-tensors", "config_groups": {
                    "a": {"weights": {"num_bits": 4, "symmetric": false, "group_size": 4}},
                    "b": {"weights": {"strategy": "block", "block_structure": [2, 2]}}}})",
                    R"("up.weight_packed": ["I32", [8, 1], [7]], "up.input_scale": ["F32", [], [1]],
                   "up.weight_scale": ["F32", [8, 2], [60]],
                   "up.weight_zero_point": ["I32", [1, 2], [1]],
                   "up.weight_shape": ["I32", [2], [8, 0, 0, 0]])"),
          quantized(R"({"quant_method": "fp8", "weight_block_size": [3, 5]})",
                    R"("up.weight": ["F8_E4M3", [8, 8], [7]],
                   "up.weight_scale_inv": ["F32", [3, 2], [60]])"),
          folder_of(kSentenceEncoder),
          built_in(R"("model_type": "bert", "architectures": ["BertForTokenClassification"],
                  "id2label": {"0": "O", "1": "B-a", "2": 7})"),
          built_in(R"("model_type": "qwen3", "architectures": ["Qwen3ForSequenceClassification"],
                  "head_dim": 2, "num_labels": 1, "pad_token_id": 0, "problem_type": "regression",
                  "rope_scaling": {"rope_type": "yarn", "factor": 2},
                  "tokenizer_class": "BertTokenizer",
                  "sbert_ce_default_activation_function": "torch.nn.Identity")"),
          folder_of(kPlan),
          old_bundle()};
}

void read(std::string_view bytes) {
  static const testing::TemporaryFolder temporary;
  // A file may name a model on the hub.
  setenv("HF_HUB_OFFLINE", "1", 1);
  setenv("HF_HUB_CACHE", temporary.path.c_str(), 1);
  const Files files = files_of(parse_json(bytes));
  const Path folder = temporary.path / "model";
  write_folder(folder, files);
  Options options{.device = DeviceKind::cpu};
  const bool has_weights =
      std::ranges::any_of(files, [](const auto& file) { return is_weights_file(file.first); });
  if (!has_weights) options.weights = "random";
  const Source source = resolve_source(folder, options);
  refuse_large(source.graph());
  source.origins.bundle ? read_bundle(source, options) : run(source, options);
}

}  // namespace tinyfuse::harness
