// Checkpoints as users have them: other models' conventions, and files that did not arrive whole.
#include "tests/cli/command.h"
#include "tests/text/hub/local_hub.h"
#include "text/hub/http.h"

namespace tinyfuse::testing {
namespace {

namespace fs = std::filesystem;

constexpr const char* kGpt2Graph = TINYFUSE_SOURCE_DIR "/models/gpt2.json";

struct Checkpoints : Cpu {
  json continuation(const std::string& prompt, const std::string& model = "tiny") const {
    return result_of({"generate", model, prompt, "-n", "8"})["tokens"];
  }
  void set(const char* key, const json& value) {
    config[key] = value;
    write_file(at("tiny/config.json"), config.dump());
  }
  // Log-probabilities show a change that the likeliest tokens may hide.
  json result_with(const Tensors& tensors, const Words& options = {}) const {
    write_safetensors(at("tiny/model.safetensors"), tensors);
    Words words = {"generate", "tiny", "a", "-n", "4"};
    words.insert(words.end(), options.begin(), options.end());
    return result_of(words);
  }
  // The same bytes, with no end-of-text token.
  void write_tokenizer(const json& post_processor = nullptr) const {
    json vocabulary = json::parse(read_file(at("tiny/vocab.json")));
    vocabulary.erase("<|endoftext|>");
    const json file = {{"model", {{"vocab", vocabulary}, {"merges", json::array()}}},
                       {"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", false}}},
                       {"post_processor", post_processor}};
    write_file(at("tiny/tokenizer.json"), file.dump());
  }
};

TEST_CASE_FIXTURE(Checkpoints,
                  "the end tokens are those of generation_config.json, if it has any") {
  const json tokens = continuation("a");
  set("eos_token_id", tokens[0]);
  const Path file = at("tiny/generation_config.json");
  write_file(file, "{}");
  CHECK(continuation("a").empty());
  write_file(file, json{{"eos_token_id", {256, tokens[3]}}}.dump());
  CHECK(continuation("a") ==
        json(tokens.begin(), std::find(tokens.begin(), tokens.end(), tokens[3])));
  for (const char* id : {"\"256\"", "[[1]]", "4294967297"}) {
    write_file(file, fmt::format(R"({{"eos_token_id": {}}})", id));
    refuses({"generate", "tiny", "a"}, {"generation_config.json", "eos_token_id", id});
  }
}

TEST_CASE_FIXTURE(Checkpoints, "an empty prompt starts from the first token that the model has") {
  write_tokenizer();
  set("eos_token_id", nullptr);
  refuses({"generate", "tiny", ""}, {"empty", "bos_token_id"});
  set("bos_token_id", 50256);
  set("eos_token_id", {50256, int{'a'}, 256});
  CHECK(continuation("") == continuation("a"));
  set("bos_token_id", int{'b'});
  CHECK(continuation("") == continuation("b"));
}

TEST_CASE_FIXTURE(Checkpoints, "a tokenizer's first token is fed to the model, and not printed") {
  const json alone = continuation("^");
  const json with_text = continuation("^a");
  write_tokenizer(
      json::parse(R"({"type": "TemplateProcessing", "special_tokens": {"^": {"ids": [94]}},
      "single": [{"SpecialToken": {"id": "^"}}, {"Sequence": {"id": "A"}}]})"));
  CHECK(continuation("") == alone);
  CHECK(continuation("a") == with_text);
  const auto truncated = [&](const std::string& prompt) {
    return result_of({"generate", "tiny", prompt, "-n", "8", "--truncate", "left"})["tokens"];
  };
  CHECK(truncated("what goes, and fifteen to keep") == continuation("fifteen to keep"));
  CHECK(succeeds({"generate", "tiny", "a", "-n", "0"}).out == "a\n");
}

TEST_CASE_FIXTURE(Checkpoints, "a token that the tokenizer lacks is counted, and has no text") {
  write_file(at("uncached.json"), kUncachedGraph);
  write_file(at("tiny/vocab.json"), R"({"a": 97, "c": 99, "<|endoftext|>": 256})");
  const json result =
      result_of({"generate", "uncached.json", "a", "-n", "3", "--tokenizer", "tiny"});
  CHECK(result["text"] == "c");
  CHECK(result["tokens"] == json{98, 99, 100});
}

TEST_CASE_FIXTURE(Checkpoints, "a continuation keeps the space that Metaspace drops from a start") {
  write_file(at("uncached.json"), kUncachedGraph);
  write_file(at("tiny/tokenizer.json"), R"({
      "model": {"vocab": [["_a", 0], ["_b", 0], ["c", 0]]},
      "pre_tokenizer": {"type": "Metaspace", "replacement": "_"},
      "decoder": {"type": "Metaspace", "replacement": "_"}})");
  CHECK(succeeds({"generate", "uncached.json", "a", "-n", "2", "--tokenizer", "tiny"}).out ==
        "a bc\n");
}

TEST_CASE_FIXTURE(Checkpoints, "bf16 shards give what one f32 file of their values gives") {
  std::array<Tensors, 2> shards;
  json index;
  size_t turn = 0;
  for (auto& [name, tensor] : weights) {
    const size_t shard = turn++ % 2;
    tensor = convert(shards[shard][name] = convert(tensor, DType::bf16), DType::f32);
    index["weight_map"][name] = fmt::format("{}.safetensors", shard);
  }
  write_safetensors(at("tiny/model.safetensors"), weights);
  const json expected = continuation("a");
  fs::remove(at("tiny/model.safetensors"));
  write_file(at("tiny/model.safetensors.index.json"), index.dump());
  write_safetensors(at("tiny/0.safetensors"), shards[0]);
  refuses({"generate", "tiny", "a"}, {"1.safetensors"});
  write_safetensors(at("tiny/1.safetensors"), shards[1]);
  CHECK(continuation("a") == expected);
  CHECK(continuation("a", "tiny/model.safetensors.index.json") == expected);
  write_file(at("tiny/model.safetensors.index.json"), index.dump().substr(0, 50));
  refuses({"generate", "tiny", "a"}, {"index.json: line 1"});
}

TEST_CASE_FIXTURE(Checkpoints, "GPT-2's prefix, its mask buffers and f16 change nothing") {
  Tensors other = {{"transformer.h.0.attn.bias", Tensor::zeros(DType::boolean, {1, 1, 24, 24})},
                   {"transformer.h.0.attn.masked_bias", Tensor::zeros(DType::f32, {})}};
  for (auto& [name, tensor] : weights) {
    const std::string prefix = name == "lm_head.weight" ? "" : "transformer.";
    tensor = convert(other[prefix + name] = convert(tensor, DType::f16), DType::f32);
  }
  CHECK(result_with(other) == result_with(weights));
}

TEST_CASE_FIXTURE(Checkpoints,
                  "a head may be absent or a copy if it is tied, and must say if not") {
  const json untied = result_with(weights);
  set("tie_word_embeddings", true);
  refuses({"generate", "tiny", "a"}, {"lm_head.weight", "--set tie_word_embeddings=false"});
  CHECK(result_with(weights, {"--set", "tie_word_embeddings=false"}) == untied);
  const json tied = result_with(weights, {"--set", "tie_word_embeddings=true"});
  CHECK(tied != untied);
  weights["lm_head.weight"] = weights["wte.weight"];
  CHECK(result_with(weights) == tied);
  weights.erase("lm_head.weight");
  CHECK(result_with(weights) == tied);
  set("tie_word_embeddings", false);
  refuses({"generate", "tiny", "a"}, {"no weight", "lm_head.weight"});
}

TEST_CASE_FIXTURE(Checkpoints, "a fine-tune's larger vocabulary serves its added tokens") {
  write_file(at("tiny/added_tokens.json"), R"({"<new>": 257})");
  refuses({"generate", "tiny", "<new>"}, {"token 257", "vocabulary has 257"});
  for (const char* name : {"wte.weight", "lm_head.weight"})
    weights[name] = random_floats(name, DType::f32, {260, 64}, 0, 1);
  write_safetensors(at("tiny/model.safetensors"), weights);
  refuses({"generate", "tiny", "a"}, {"f32[260, 64]", "f32[257, 64]", "config.json"});
  set("vocab_size", 260);
  CHECK(succeeds({"generate", "tiny", "<new>", "-n", "1"}).out.starts_with("<new>"));
}

TEST_CASE_FIXTURE(Checkpoints, "shards load by hub name or from a folder, named in any script") {
  const json expected = continuation("a");
  const std::string shard = "часть 1 #%.safetensors";
  json index;
  for (const auto& entry : weights) index["weight_map"][entry.first] = shard;
  Hub hub;
  auto& files = hub.commits[hub.head];
  for (const std::string name : {"config.json", "vocab.json", "merges.txt"})
    files[name] = read_file(at("tiny/" + name));
  variables = {{"HF_ENDPOINT", hub.server.url()},
               {"HF_HUB_OFFLINE", "0"},
               {"HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"},
               {"HF_HUB_CACHE", hub.temporary.path / "我的 模型"},
               {"TINYFUSE_DRIVER", at("absent.so")}};
  SUBCASE("whole") {
    files["model.safetensors.index.json"] = index.dump();
    files[url_escape(shard)] = read_file(at("tiny/model.safetensors"));
    CHECK(continuation("a", "owner/model") == expected);
    const Path cache = variables["HF_HUB_CACHE"];
    CHECK(continuation("a", cache / "models--owner--model/snapshots" / hub.head) == expected);
  }
  SUBCASE("with a shard outside") {
    index["weight_map"]["wte.weight"] = "../../../../out";
    files["model.safetensors.index.json"] = index.dump();
    refuses({"generate", "owner/model", "a"}, {"wte.weight", "inside this folder"});
    for (const Request& request : hub.server.take_requests()) CHECK(!request.path.ends_with("out"));
  }
  SUBCASE("with only .bin weights") {
    files["pytorch_model.bin"] = "PK";
    refuses({"generate", "owner/model", "a"}, {"no model.safetensors", "save_pretrained"});
  }
}

TEST_CASE_FIXTURE(Checkpoints, "a long context is given only as far as a call needs it") {
  set("n_positions", 100000);
  const auto has_context = [&](Words options, const std::string& tokens) {
    options.insert(options.begin(), {"explain", "tiny"});
    return contains(succeeds(options).out, "context=" + tokens + ",");
  };
  CHECK(has_context({"--dim", "tokens=1"}, "4096"));
  CHECK(has_context({"--dim", "tokens=1", "--max-context", "100000"}, "100000"));
  CHECK(has_context({"--dim", "tokens=5000"}, "5000"));
  CHECK(has_context({"--dim", "tokens=99999"}, "99999"));
  refuses({"explain", "tiny", "--dim", "tokens=9", "--max-context", "8"}, {"larger --max-context"});
  const Outcome limited =
      succeeds({"generate", "tiny", "a", "--weights", "random", "--max-context", "2"});
  CHECK(contains(limited.err, "larger --max-context"));
  const std::string prompt(5000, 'a');
  const Outcome many = succeeds(
      {"generate", "tiny", "--prompts", "-", "-n", "0", "--weights", "random"}, "a\n" + prompt);
  CHECK(contains(many.out, "\"index\":1"));
  CHECK(succeeds({"generate", "tiny", prompt, "-n", "0", "--weights", "random"}).out ==
        prompt + "\n");
}

TEST_CASE_FIXTURE(Checkpoints, "a file that is empty, UTF-16, in LFS or a broken link is named") {
  write_tokenizer();
  const Words words = {"generate", kGpt2Graph, "a", "--weights", "tiny"};
  for (const std::string name : {"config.json", "tokenizer.json"}) {
    const Path file = at("tiny/" + name);
    const std::string sound = read_file(file);
    const std::map<std::string, std::string> causes = {
        {"", "empty"},
        {std::string("\xFF\xFE{\0}\0", 6), "UTF-16"},
        {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"}};
    for (const auto& [bytes, cause] : causes) {
      write_file(file, bytes);
      refuses(words, {name, cause});
    }
    fs::remove(file);
    fs::create_symlink("../blobs/absent", file);
    refuses(words, {name, "a link to ../blobs/absent"});
    fs::remove(file);
    write_file(file, "\uFEFF" + sound);
  }
  succeeds(words);
}

TEST_CASE_FIXTURE(Checkpoints, "a wrong file, or none for the config, does not pass unremarked") {
  refuses({"generate", "tiny/config.json", "a"}, {"not a graph", "folder"});
  write_file(at("tiny/pytorch_model.bin"), "PK\3\4 and the rest of an archive");
  refuses({"generate", "tiny/pytorch_model.bin", "a"}, {"pytorch_model.bin", "save_pretrained"});
  fs::remove(at("tiny/config.json"));
  const Outcome outcome = succeeds({"dump", kGpt2Graph, "--weights", "tiny", "--stage", "lowered"});
  CHECK(contains(outcome.err, "no config.json"));
}

}  // namespace
}  // namespace tinyfuse::testing
