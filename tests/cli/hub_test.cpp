// The commands on a model of the hub, which the test runs on the loopback interface.
#include "tests/cli/command.h"
#include "tests/text/hub/local_hub.h"

namespace tinyfuse::testing {
namespace {

struct OnHub : Cpu {
  // Both commits hold `tiny`.
  OnHub() {
    for (const std::string name : {"config.json", "vocab.json", "merges.txt", "model.safetensors"})
      first[name] = second[name] = read_file(at("tiny/" + name));
    variables["HF_ENDPOINT"] = hub.server.url();
    variables["HF_HUB_OFFLINE"] = "0";
    variables["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1";
    variables["HF_HUB_CACHE"] = hub.settings.cache;
  }

  json continuation(Words model) const {
    model.insert(model.begin(), "generate");
    model.insert(model.end(), {"a", "-n", "4"});
    return result_of(model)["tokens"];
  }

  Hub hub;
  std::map<std::string, std::string>& first = hub.commits[first_commit];
  std::map<std::string, std::string>& second = hub.commits[second_commit];
  json usual = continuation({"tiny"});
  std::string ends_at_once = json{{"eos_token_id", usual[0]}}.dump();
};

TEST_CASE_FIXTURE(OnHub, "--revision chooses the version of the hub's checkpoint") {
  second["generation_config.json"] = ends_at_once;
  second["added_tokens.json"] = R"({"<new>": 257})";
  CHECK(continuation({"owner/model", "--revision", "v2"}).empty());
  CHECK(continuation({"tiny", "--weights", "owner/model", "--revision", second_commit}).empty());
  CHECK(continuation({"owner/model"}) == usual);
  CHECK(succeeds(
            {"tokenize", "owner/model", "<new>", "--tokenizer", "owner/model", "--revision", "v2"})
            .out == "257\n");
  refuses({"generate", "owner/model", "a", "--revision", "v9"}, {"no such revision", "v9"});
  refuses({"generate", "tiny", "a", "--revision", "v2"}, {"--revision", "hub name"});
}

TEST_CASE_FIXTURE(OnHub, "a required file that was uploaded later is found") {
  SUBCASE("the weights") { first.erase("model.safetensors"); }
  SUBCASE("the weights, in shards") {
    first.erase("model.safetensors");
    json index;
    for (const auto& entry : weights) index["weight_map"][entry.first] = "shard.safetensors";
    second["model.safetensors.index.json"] = index.dump();
    second["shard.safetensors"] = second.extract("model.safetensors").mapped();
  }
  SUBCASE("the tokenizer") { first.erase("vocab.json"); }
  CHECK(tinyfuse({"generate", "owner/model", "a"}).status == 1);
  hub.head = second_commit;
  CHECK(continuation({"owner/model"}) == usual);
}

TEST_CASE_FIXTURE(OnHub, "the end tokens come with the weights, for a later run that is offline") {
  first["generation_config.json"] = ends_at_once;
  write_safetensors(at("ids.safetensors"), {{"ids", Tensor::zeros(DType::i32, {1, 2})}});
  succeeds({"run", "owner/model", "--input", "ids.safetensors", "-o", "logits.safetensors"});
  variables["HF_HUB_OFFLINE"] = "1";
  CHECK(continuation({"owner/model", "--tokenizer", "tiny"}).empty());
}

}  // namespace
}  // namespace tinyfuse::testing
