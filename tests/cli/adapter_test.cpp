// How an adapter is named, refused and remembered. tests/python checks its results against peft.
#include "tests/cli/adapters.h"
#include "tests/text/hub/local_hub.h"

namespace tinyfuse::testing {
namespace {

namespace fs = std::filesystem;

using Adapted = WithAdapter<Cpu>;

TEST_CASE_FIXTURE(Adapted, "an adapter is an option, or the model, or lies beside its base") {
  const json expected = tokens_of({"merged"});
  const json plain = tokens_of({"tiny"});
  REQUIRE(plain != expected);
  CHECK(tokens_of({"tiny", "--adapter", "lora"}) == expected);
  CHECK(tokens_of({"lora"}) == expected);
  CHECK(succeeds({"tokenize", "lora", "hi"}).out == "104 105\n");
  write_file(at("lora/config.json"), R"({"model_type": "stale"})");
  CHECK(tokens_of({"lora"}) == expected);

  fs::rename(at("tiny"), at("base"));
  refuses({"generate", "lora", "a"}, {"tiny"});
  CHECK(tokens_of({"lora", "--weights", "base"}) == expected);
  fs::copy(at("lora"), at("base"), fs::copy_options::skip_existing | fs::copy_options::recursive);
  CHECK(tokens_of({"base"}) == expected);
  CHECK(tokens_of({"base/model.safetensors"}) == plain);
  refuses({"generate", "base", "a", "--adapter", "lora"}, {"only one"});
  refuses({"generate", "merged", "a", "--weights", "base"}, {"peft adapter", "--adapter"});
}

TEST_CASE_FIXTURE(Adapted, "an adapter on the hub, and its own tokenizer") {
  const json expected = tokens_of({"merged"});
  for (const char* file : {"vocab.json", "merges.txt", "config.json"})
    fs::copy(at("tiny") / file, at("lora"));
  write_file(at("lora/added_tokens.json"), R"({"<new>": 257})");
  CHECK(succeeds({"tokenize", "tiny", "<new>", "--adapter", "lora"}).out == "257\n");
  Hub hub;
  hub.commits[hub.head].clear();
  for (const char* file : {"adapter_config.json", "adapter_model.safetensors"})
    hub.commits[hub.head][file] = read_file(at("lora") / file);
  variables = {{"HF_ENDPOINT", hub.server.url()},
               {"HF_HUB_OFFLINE", "0"},
               {"HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"},
               {"HF_HUB_CACHE", hub.settings.cache}};
  hide("TINYFUSE_DRIVER");
  CHECK(tokens_of({"owner/model"}) == expected);
  refuses({"generate", "tiny", "a", "--adapter", "lroa"}, {"lroa is no file or folder"});
  variables["HF_HUB_OFFLINE"] = "1";
  CHECK(tokens_of({"tiny", "--adapter", "owner/model"}) == expected);
}

TEST_CASE_FIXTURE(Adapted, "an adapter that cannot be merged is refused by name") {
  Words words = {"generate", "tiny", "a", "--adapter", "lora"};
  std::string part;
  const auto fault = [&](const std::string& message, const std::function<void()>& make) {
    SUBCASE(message.c_str()) {
      make();
      part = message;
    }
  };
  fault("a_later_variant = true", [&] { adapter["a_later_variant"] = true; });
  fault("the rank 4", [&] { adapter["rank_pattern"] = {{"c_proj", 4}}; });
  fault("alpha_pattern: cannot compile", [&] { adapter["alpha_pattern"] = {{"(", 4}}; });
  fault("limit of 4096 patterns", [&] {
    for (int i = 0; i <= 4096; ++i) adapter["rank_pattern"][std::to_string(i)] = 1;
  });
  fault("lora_alpha must be a number", [&] { adapter["lora_alpha"] = "2"; });
  fault("but no", [&] { factors.erase(kB); });
  fault("lora_B.weight", [&] { factors.erase(kA); });
  fault("no tensors", [&] { factors.clear(); });
  fault("[3, 64]", [&] { factors[kA] = Tensor::zeros(DType::f32, {1, 3}); });
  fault("is not finite", [&] { factors[kA].set(0, HUGE_VAL); });
  fault(R"(does not read: "score.weight")", [&] { factors["score.weight"] = factors[kA]; });
  fault("but the graph needs", [&] { factors["wte.weight"] = factors[kA]; });
  fault("no peft adapter", [&] { words.back() = "merged"; });
  fault("is the folder", [&] { words.back() = "lora/adapter_model.safetensors"; });
  fault("merged into a checkpoint", [&] { words.insert(words.end(), {"--weights", "random"}); });
  fault("changes the head", [&] {
    factors["lm_head.weight"] = weights["lm_head.weight"];
    words.insert(words.end(), {"--set", "tie_word_embeddings=true"});
  });
  save_adapter();
  refuses(words, {part});
}

TEST_CASE_FIXTURE(Adapted, "--resume tells adapters apart") {
  write_file(at("in.jsonl"), R"({"prompt": "a"})");
  Words words = {"generate", "lora", "--prompts", "in.jsonl", "-o", "out", "--resume", "-n", "2"};
  succeeds(words);
  succeeds(words);
  SUBCASE("none") { words[1] = "tiny"; }
  SUBCASE("another alpha") { adapter["lora_alpha"] = 3; }
  SUBCASE("another number") { factors[kB].set(5, 0.125); }
  save_adapter();
  refuses(words, {"another model"});
}

}  // namespace
}  // namespace tinyfuse::testing
