// The commands end to end, on a machine with neither a driver nor NVRTC.
#include "tests/cli/command.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE_FIXTURE(Cpu, "run falls back to the CPU and says so, unless the CPU was asked for") {
  Words words = {"run", "identity.json", "--input", "x.safetensors", "--output", "y.safetensors"};
  CHECK(contains(succeeds(words).err, "running on the CPU"));
  const Tensor y = read_safetensors(at("y.safetensors")).at("y");
  REQUIRE(y.shape == std::vector<int64_t>{3, 8});
  for (int i = 0; i < y.count(); ++i) CHECK(y.as<float>()[i] == doctest::Approx(1));
  words.insert(words.end(), {"--device", "cpu"});
  CHECK(succeeds(words).err.empty());
  words.insert(words.end(), {"--dtype", "f16"});
  CHECK(contains(succeeds(words).err, "--dtype f16"));
}

TEST_CASE_FIXTURE(Cpu, "an output replaces an earlier one, but nothing that the command reads") {
  write_safetensors(at("ids.safetensors"),
                    {{"ids", random_integers("ids", DType::i32, {1, 2}, 9)}});
  const auto run_to = [](const std::string& output) {
    return Words{"run", "tiny", "--input", "ids.safetensors", "-o", output};
  };
  for (int turn = 0; turn < 2; ++turn) succeeds(run_to("tiny/out.safetensors"));
  std::filesystem::create_symlink("tiny/model.safetensors", at("link"));
  for (const char* own : {"tiny/model.safetensors", "tiny/config.json", "tiny/merges.txt", "link"})
    refuses(run_to(own), {own, "a file of the model"});
  for (const char* respelt : {"tiny/model.safetensors/", "absent/../tiny/config.json"})
    refuses(run_to(respelt), {respelt, "cannot write"});
  refuses({"export", "tiny", "-o", "absent/../tiny"}, {"cannot write"});
  refuses({"generate", "tiny", "--prompts", "tiny/merges.txt", "-o", "tiny/config.json"},
          {"a file of the model"});
  refuses(run_to("./ids.safetensors"), {"the file of inputs"});
  refuses({"run", "identity.json", "--input", "x.safetensors", "-o", "identity.json"},
          {"the model itself"});

  write_file(at("tiny/model.safetensors.index.json"), "{");  // which is not read
  succeeds(run_to("tiny/out.safetensors"));
  std::filesystem::rename(at("tiny/model.safetensors"), at("tiny/shard.safetensors"));
  json index;
  for (const auto& weight : weights) index["weight_map"][weight.first] = "shard.safetensors";
  write_file(at("tiny/model.safetensors.index.json"), index.dump());
  refuses(run_to("tiny/shard.safetensors"), {"a file of the model"});
  succeeds(run_to("tiny/out.safetensors"));
}

TEST_CASE_FIXTURE(Cpu, "run refuses a negative token id") {
  const Tensor ids = Tensor::zeros(DType::i64, {1, 3});
  ids.as<int64_t>()[1] = -100;
  write_safetensors(at("ids.safetensors"), {{"ids", ids}});
  refuses({"run", "tiny", "--input", "ids.safetensors", "-o", "out"}, {"-100 is out of range"});
}

TEST_CASE_FIXTURE(Cpu, "run takes a language model's ids in any batch and either integer type") {
  const Words words = {"run", "tiny", "--input", "ids.safetensors", "--output", "out.safetensors"};
  const Tensor ids = random_integers("ids", DType::i64, {3, 5}, 257);
  write_safetensors(at("ids.safetensors"), {{"ids", ids}});
  succeeds(words);
  CHECK(read_safetensors(at("out.safetensors")).at("logits").shape ==
        std::vector<int64_t>{3, 5, 257});
  std::filesystem::remove(at("out.safetensors"));
  for (const int64_t bad : {int64_t{257}, int64_t{1} << 32}) {
    ids.set(7, bad);
    write_safetensors(at("ids.safetensors"), {{"ids", ids}});
    refuses(words, {std::to_string(bad)});
  }
}

TEST_CASE_FIXTURE(Cpu, "generate prints the prompt and its continuation, or JSON") {
  const json result = result_of({"generate", "tiny", "héllo", "-n", "6"});
  CHECK(result["tokens"].size() == 6);
  const std::string whole = "héllo" + result["text"].get<std::string>();
  CHECK(succeeds({"generate", "tiny", "héllo", "-n", "6"}).out.starts_with(whole));
  CHECK(succeeds({"generate", "tiny", "-", "-n", "6"}, "héllo").out.starts_with(whole));
  CHECK(result_of({"generate", "tiny", "héllo", "-n", "0"})["tokens"].empty());
  for (const char* prompt : {"run", "[a,b]", "{}"}) {
    CHECK(succeeds({"generate", "tiny", prompt, "-n", "1"}).out.starts_with(prompt));
  }
}

TEST_CASE_FIXTURE(Cpu, "sampling follows its seed, and a filter turns it on") {
  const auto tokens = [&](Words options) {
    options.insert(options.begin(), {"generate", "tiny", "a", "-n", "12"});
    return result_of(options)["tokens"];
  };
  const json sampled = tokens({"--top-k", "200", "--seed", "1"});
  CHECK(sampled == tokens({"--top-k", "200", "--seed", "1", "--temperature", "1"}));
  CHECK(sampled != tokens({"--top-k", "200", "--seed", "2"}));
  CHECK(sampled != tokens({}));
  CHECK(tokens({"--top-k", "1"}) == tokens({}));
  CHECK(tokens({"--temperature", "1"}) != tokens({"--temperature", "1"}));
}

TEST_CASE_FIXTURE(Cpu,
                  "generation stops at any end token, and an empty prompt starts from the first") {
  const json tokens = result_of({"generate", "tiny", "a", "-n", "8"})["tokens"];
  config["eos_token_id"] = {256, tokens[3]};
  write_file(at("tiny/config.json"), config.dump());
  CHECK(result_of({"generate", "tiny", "a", "-n", "8"})["tokens"] ==
        json(tokens.begin(), std::find(tokens.begin(), tokens.end(), tokens[3])));
  config["eos_token_id"] = int{'a'};
  write_file(at("tiny/config.json"), config.dump());
  CHECK(result_of({"generate", "tiny", "", "-n", "8"}) ==
        result_of({"generate", "tiny", "a", "-n", "8"}));
}

TEST_CASE_FIXTURE(Cpu, "the context limit refuses a prompt, or ends its continuation") {
  refuses({"generate", "tiny", std::string(25, 'a')}, {"25", "24", "Shorten"});
  refuses({"generate", "tiny", "abcde", "--max-context", "4"}, {"5", "4", "--max-context"});
  const Outcome outcome = succeeds({"generate", "tiny", std::string(21, 'a'), "--json"});
  CHECK(json::parse(outcome.out)["tokens"].size() == 3);
  CHECK(contains(outcome.err, "context limit of 24"));
}

TEST_CASE_FIXTURE(Cpu, "with no cache, generate names the obstacle and recomputes") {
  write_file(at("uncached.json"), kUncachedGraph);
  const Outcome outcome =
      succeeds({"generate", "uncached.json", "ba", "-n", "3", "--tokenizer", "tiny"});
  CHECK(outcome.out == "bacde\n");
  CHECK(contains(outcome.err, "no KV cache"));
  CHECK(contains(outcome.err, "top"));
}

TEST_CASE_FIXTURE(Cpu, "--weights brings the config and the tokenizer, and random ones repeat") {
  const std::string graph = TINYFUSE_SOURCE_DIR "/models/gpt2.json";
  const json expected = result_of({"generate", "tiny", "a", "-n", "4"});
  for (const char* where : {"tiny", "tiny/model.safetensors"}) {
    CHECK(result_of({"generate", graph, "a", "-n", "4", "--weights", where}) == expected);
  }
  std::filesystem::remove(at("tiny/model.safetensors"));
  CHECK(result_of({"generate", "tiny", "a", "-n", "4", "--weights", "random"}) == expected);
  refuses({"generate", graph, "a", "--tokenizer", "tiny"}, {"--weights"});
  refuses({"generate", graph, "a", "--weights", "random"}, {"--tokenizer"});
}

TEST_CASE_FIXTURE(Cpu, "tokenize needs no graph") {
  write_file(at("tiny/config.json"), R"({"model_type": "other"})");
  CHECK(succeeds({"tokenize", "tiny", "hi"}).out == "104 105\n");
  CHECK(succeeds({"tokenize", "tiny", "-"}, "\uFEFFh\r\n").out == "104 13 10\n");
  CHECK(succeeds({"tokenize", "tiny", "hi", "--tokenizer", "tiny/vocab.json"}).out == "104 105\n");
  CHECK(result_of({"tokenize", "tiny", ""}) == json::parse(R"({"tokens": []})"));
  refuses({"dump", "tiny"}, {"config.json", "\"other\"", "gpt2"});
}

TEST_CASE_FIXTURE(Cpu, "a bad graph, model or input is refused") {
  const std::string graph = kIdentityGraph;
  write_file(at("cut.json"), graph.substr(0, 100));
  write_file(at("bad.json"), std::string(graph).replace(graph.find("cos"), 3, "cot"));
  write_safetensors(at("wide.safetensors"), {{"x", Tensor::zeros(DType::f32, {3, 9})}});
  refuses({"compile", "cut.json", "-o", "plan"}, {"cut.json"});
  refuses({"dump", "bad.json", "-o", "files"}, {"bad.json", "\"c\"", "cot"});
  refuses({"dump", "absent.json"}, {"absent.json", "no such file"});
  refuses({"dump", "someone/absent"}, {"someone/absent", "HF_HUB_OFFLINE"});
  refuses({"run", "identity.json", "--input", "wide.safetensors", "-o", "y"},
          {"wide.safetensors", "\"x\"", "9"});
  refuses({"run", "identity.json", "--input", "x.safetensors", "-o", "absent/y"}, {"absent/y"});
  refuses({"generate", "identity.json", "a"}, {"language model"});
  refuses({"generate", "tiny", "\xFF"}, {"UTF-8"});
  write_file(at("tiny/config.json"), "{");
  refuses({"generate", "tiny", "a"}, {"config.json", "tiny"});
}

TEST_CASE_FIXTURE(Cpu, "a weight that is missing, misshapen or cut off is refused") {
  const Path file = at("tiny/model.safetensors");
  const auto all_refuse = [&](const Words& parts) {
    refuses({"generate", "tiny", "a"}, parts);
    refuses({"compile", "tiny", "-o", "plan"}, parts);
  };
  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1);
  all_refuse({"model.safetensors"});
  weights["ln_f.bias"] = Tensor::zeros(DType::f32, {63});
  write_safetensors(file, weights);
  all_refuse({"ln_f.bias", "63", "64"});
  weights.erase("ln_f.bias");
  write_safetensors(file, weights);
  all_refuse({"model.safetensors", "ln_f.bias"});
}

TEST_CASE_FIXTURE(Cpu, "a missing driver or NVRTC is named") {
  refuses({"generate", "tiny", "a", "--device", "cuda"}, {"driver", "absent.so", "--device cpu"});
  refuses({"check", "identity.json"}, {"needs a GPU", "absent.so"});
  refuses({"compile", "identity.json", "-o", "plan"}, {"NVRTC", "absent.so"});
  refuses({"dump", "identity.json", "--stage", "ptx", "-o", "files"}, {"NVRTC", "absent.so"});
  const std::string report = succeeds({"doctor"}).out;
  CHECK(contains(report, "TINYFUSE_DRIVER"));
  CHECK(contains(report, "TINYFUSE_NVRTC"));
}

TEST_CASE_FIXTURE(Cpu, "bad usage exits 2") {
  refuses({}, {"command"}, 2);
  refuses({"train"}, {"unknown command \"train\""}, 2);
  refuses({"generat", "tiny", "a"}, {"Did you mean \"generate\"?"}, 2);
  refuses({"generate", "tiny", "a", "--temprature=1"}, {"Did you mean \"--temperature\"?"}, 2);
  refuses({"compile", "tiny", "--outptu", "plan"}, {"Did you mean \"--output\"?"}, 2);
  refuses({"generate", "tiny", "A", "compiler", "is"}, {"\"compiler\" was not", "quotes"}, 2);
  refuses({"generate", "tiny", "-a b"}, {"Put --"}, 2);
  refuses({"--device", "cpu", "generate", "tiny", "a"}, {"options go after the command"}, 2);
  refuses({"compile", "tiny"}, {"--output"}, 2);
  refuses({"generate", "tiny"}, {"PROMPT"}, 2);
  const std::vector<Words> options = {
      {"-n", "-1"},         {"--temperature", "-1"},  {"--temperature", "nan"},
      {"--top-k", "1.5"},   {"--top-p", "0"},         {"--top-p", "1.1"},
      {"--min-p", "1.1"},   {"--seed", "-1"},         {"--device", "cuda:x"},
      {"--dtype", "i32"},   {"--arch", "sm_1"},       {"--max-batch", "0"},
      {"--set", "n_layer"}, {"--disable", "nothing"}, {"--weights", ""}};
  for (const Words& option : options) {
    refuses({"generate", "tiny", "a", option[0], option[1]}, {option[0]}, 2);
  }
  CHECK(succeeds({"--version"}).out.starts_with("tinyfuse "));
  CHECK(contains(succeeds({"generate", "--help"}).out, "--top-p"));
}

TEST_CASE_FIXTURE(Cpu, "a closed pipe ends a command quietly") {
  for (const Words& words :
       {Words{"generate", "tiny", "a", "--device", "cpu"}, Words{"dump", "tiny"}}) {
    const Outcome outcome = tinyfuse(words, "", true);
    CHECK(outcome.status == 0);
    CHECK(outcome.err.empty());
  }
}

}  // namespace
}  // namespace tinyfuse::testing
