// Bundles, and plans for several architectures.
#include "tests/cli/command.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {
namespace {

namespace fs = std::filesystem;

struct Bundling : Sandbox {
  std::string own = make_target(std::to_string(require_gpu().capability)).arch();
  std::string other = own == "sm_75" ? "sm_80" : "sm_75";
};

TEST_CASE_FIXTURE(Bundling, "a bundle that was compiled with no GPU needs nothing outside itself") {
  const json endless = result_of({"generate", "tiny", "hello", "-n", "8", "--dtype", "f32"});
  write_file(at("tiny/generation_config.json"),
             json{{"eos_token_id", endless["tokens"][5]}}.dump());
  const json expected = result_of({"generate", "tiny", "hello", "-n", "8", "--dtype", "f32"});
  REQUIRE(expected["stop_reason"] == "end_token");
  hide("TINYFUSE_DRIVER");
  succeeds({"compile", "tiny", "-o", "made", "--dtype", "f32", "--bundle", "--arch", own});
  variables.erase("TINYFUSE_DRIVER");
  CHECK(!contains(read_file(at("made/manifest.json")), folder.path));
  fs::rename(at("made"), at("bundle"));
  fs::rename(at("tiny"), at("elsewhere"));
  succeeds({"compile", "bundle", "-o", "bundle"});  // which stays one
  fs::remove(at("elsewhere/generation_config.json"));
  succeeds({"compile", "bundle", "--weights", "elsewhere", "-o", "bundle"});  // and keeps its own
  refuses({"compile", "elsewhere", "--tokenizer", "bundle", "-o", "bundle"},
          {"replace the tokenizer"});
  refuses({"generate", "elsewhere", "a", "--weights", "bundle"}, {"is a plan"});

  hide("TINYFUSE_NVRTC");
  Words words = {"generate", "bundle", "hello", "-n", "8"};
  CHECK(result_of(words) == expected);
  CHECK(succeeds({"tokenize", "bundle", "hi"}).out == "104 105\n");
  CHECK(contains(succeeds({"score", "bundle", "-"}, "some text").out, "perplexity"));
  succeeds({"export", "bundle", "-o", "from_bundle"});
  succeeds({"export", "elsewhere", "-o", "from_checkpoint", "--dtype", "f32"});
  CHECK(read_file(at("from_bundle/weights.bin")) == read_file(at("from_checkpoint/weights.bin")));

  for (const char* name : {"weights.bin", "weights.json", "vocab.json", "generation_config.json"}) {
    const Path file = at("bundle") / name;
    const std::string bytes = read_file(file);
    write_file(file, bytes.substr(1) + " ");
    refuses(words, {name, "damaged"});
    fs::remove(file);
    refuses(words, {name});
    write_file(file, bytes);
  }
  write_file(at("bundle/added_tokens.json"), "{}");
  refuses(words, {"added_tokens.json", "checksum"});
  fs::resize_file(at("bundle/added_tokens.json"), uintmax_t{100} << 30);  // which takes no disk
  refuses(words, {"added_tokens.json", "limit of 1024 MiB"});
  fs::remove(at("bundle/added_tokens.json"));
  words.insert(words.end(), {"--device", "cpu"});
  refuses(words, {"bundle", "--weights"});
  words.insert(words.end(), {"--weights", "elsewhere"});
  check_same_completion(result_of(words), expected);
  const std::string graph = TINYFUSE_SOURCE_DIR "/models/gpt2.json";
  refuses({"compile", graph, "-o", "empty", "--bundle"}, {"--weights"});
}

TEST_CASE_FIXTURE(Bundling,
                  "a plan for several architectures takes the GPU's, and holds weights once") {
  write_file(at("scale.json"),
             R"({"format": 1, "inputs": {"x": {"dtype": "f32", "shape": ["rows", 8]}},
    "weights": {"w": {"shape": [8]}}, "nodes": [{"out": "y", "op": "mul", "in": ["x", "w"]}], "outputs": ["y"]})");
  const auto compile = [&](const char* plan, Words words) {
    words.insert(words.begin(),
                 {"compile", "scale.json", "--weights", "random", "--bundle", "-o", plan});
    return succeeds(words).err;
  };
  const auto run = [](const char* plan) {
    return Words{"run", plan, "--input", "x.safetensors", "-o", "y"};
  };
  compile("one", {"--arch", other});
  refuses(run("one"), {other, "does not run", "--arch"});
  CHECK(contains(compile("both", {"--arch", other, "--arch", own, "--arch", own}),
                 fmt::format("1 kernel for {} and 1 kernel for {}\n", other, own)));
  CHECK(fs::file_size(at("both/weights.bin")) == fs::file_size(at("one/weights.bin")));
  succeeds({"compile", "both", "-o", "both"});
  CHECK(contains(succeeds({"dump", "both"}).out, "for " + own));
  CHECK(contains(succeeds({"dump", "both", "--arch", other}).out, "for " + other));
  refuses({"dump", "both", "--arch", "sm_121"}, {own, other});

  succeeds(
      {"run", "scale.json", "--weights", "random", "--input", "x.safetensors", "-o", "expected"});
  hide("TINYFUSE_NVRTC");
  succeeds(run("both"));
  CHECK(read_file(at("y")) == read_file(at("expected")));
}

}  // namespace
}  // namespace tinyfuse::testing
