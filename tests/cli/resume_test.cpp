// `generate --prompts` keeps the results of one model and its settings, and loses none unnoticed.
#include <fstream>

#include "cli/commands/generate_file.h"
#include "tests/cli/command.h"

namespace tinyfuse::testing {
namespace {

namespace fs = std::filesystem;

struct Resuming : Cpu {
  static Words command(Words words, const std::string& model = "tiny") {
    words.insert(words.begin(),
                 {"generate", model, "--prompts", "in.jsonl", "-o", "out.jsonl", "--resume"});
    return words;
  }
  void write_prompts(const std::vector<json>& prompts) const {
    std::string lines;
    for (const json& prompt : prompts) lines += prompt.dump() + "\n";
    write_file(at("in.jsonl"), lines);
  }
  size_t count_results() const { return by_index(read_file(at("out.jsonl"))).size(); }

  // Runs in this process, so that `disturb` comes at a known point: once there is a first result.
  std::string error_if(const std::function<void()>& disturb) const {
    Options options{.device = DeviceKind::cpu};
    bool is_disturbed = false;
    options.progress = [&](std::string_view, int64_t done, int64_t) {
      if (done > 0 && !std::exchange(is_disturbed, true)) disturb();
    };
    const FileRequest request{.prompts = at("in.jsonl"), .batch = 2, .output = at("out.jsonl")};
    return error_of([&] { generate_file(resolve_source(at("tiny"), options), options, request); });
  }

  const json a = {{"prompt", "a"}};
  const json b = {{"prompt", "b"}};
};

TEST_CASE_FIXTURE(Resuming, "--resume refuses another model, but takes the same one elsewhere") {
  write_prompts({a});
  succeeds(command({"-n", "2"}));
  const std::string results = read_file(at("out.jsonl"));
  fs::copy(at("tiny"), at("other"));
  Words options = {"-n", "2"};
  SUBCASE("one weight") {
    weights["h.0.mlp.c_fc.weight"].set(777, 0.125);
    write_safetensors(at("other/model.safetensors"), weights);
  }
  SUBCASE("random weights") { options.insert(options.end(), {"--weights", "random"}); }
  SUBCASE("the config") { options.insert(options.end(), {"--set", "layer_norm_epsilon=2e-5"}); }
  SUBCASE("the tokenizer") { write_file(at("other/added_tokens.json"), R"({"<new>": 257})"); }
  SUBCASE("the end token") {
    write_file(at("other/generation_config.json"), R"({"eos_token_id": 7})");
  }
  refuses(command(options, "other"), {"out.jsonl: line 1", "another model"});
  write_prompts({a, b});
  refuses(command(options, "other"), {"another model"});
  CHECK(read_file(at("out.jsonl")) == results);

  fs::rename(at("tiny"), at("moved"));
  config["_name_or_path"] = "moved";
  write_file(at("moved/config.json"), config.dump(2));
  succeeds(command({"-n", "2", "--batch", "1"}, "moved"));
  CHECK(count_results() == 2);
}

TEST_CASE_FIXTURE(Resuming, "--resume refuses other settings, if they bear on a result") {
  write_prompts({a});
  succeeds(command({"-n", "2"}));
  for (const Words& other : std::vector<Words>{{"-n", "3"},
                                               {"-n", "2", "--top-k", "5"},
                                               {"-n", "2", "--stop", "x"},
                                               {"-n", "2", "--repetition-penalty", "2"},
                                               {"-n", "2", "--max-context", "2"}})
    refuses(command(other), {"line 1 of in.jsonl", "other settings"});
  succeeds(command({"-n", "2", "--seed", "9", "--max-context", "3", "--truncate", "left"}));
  write_prompts({{{"prompt", "a"}, {"id", 1}}});
  refuses(command({"-n", "2"}), {"another id"});
  write_prompts({{{"prompt", "a"}, {"max_tokens", 2}}});
  succeeds(command({}));
}

TEST_CASE_FIXTURE(Resuming, "--resume holds sampling to its seed, unless that was a random one") {
  write_prompts({a, {{"prompt", "b"}, {"top_k", 5}}});
  succeeds(command({"-n", "2"}));
  succeeds(command({"-n", "2"}));
  refuses(command({"-n", "2", "--seed", "1"}), {"line 2 of in.jsonl"});
  fs::remove(at("out.jsonl"));
  succeeds(command({"-n", "2", "--seed", "1"}));
  succeeds(command({"-n", "2", "--seed", "1"}));
  refuses(command({"-n", "2", "--seed", "2"}), {"line 2 of in.jsonl"});
  refuses(command({"-n", "2"}), {"line 2 of in.jsonl"});
}

TEST_CASE_FIXTURE(Resuming, "the results of version 0.1 resume, and what is added is recorded") {
  const Path fixture = TINYFUSE_SOURCE_DIR "/tests/fixtures/results-0.1";
  const std::string earlier = read_file(fixture / "results.jsonl");
  write_file(at("in.jsonl"), read_file(fixture / "prompts.jsonl"));
  write_file(at("out.jsonl"), earlier);
  CHECK(contains(succeeds(command({"-n", "3"})).err, "2 results are not recorded"));
  CHECK(read_file(at("out.jsonl")).starts_with(earlier));
  CHECK(count_results() == 4);
  succeeds(command({"-n", "3"}));
  refuses(command({"-n", "4"}), {"other settings"});
  refuses(command({"-n", "3", "--weights", "random"}), {"line 3", "another model"});
}

TEST_CASE_FIXTURE(Resuming, "a file that is disturbed during a run is an error") {
  // With one prompt the disturbance comes after all reading and writing.
  for (const size_t count : {1, 200}) {
    const auto check = [&](const std::function<void()>& disturb, const std::string& part) {
      write_prompts(std::vector<json>(count, {{"prompt", "a"}, {"max_tokens", 1}}));
      fs::remove(at("out.jsonl"));
      const std::string error = error_if(disturb);
      CHECK_MESSAGE(contains(error, part), error);
    };
    const std::string changed = "in.jsonl: the file was changed during the run";
    check([&] { std::ofstream(at("in.jsonl")) << b; }, changed);
    check([&] { write_prompts({b}); }, changed);
    check([&] { fs::remove(at("in.jsonl")); }, "no error");
    CHECK(count_results() == count);
    check([&] { fs::remove(at("out.jsonl")); }, "out.jsonl: the file was removed");
    check([&] { fs::resize_file(at("out.jsonl"), 0); }, "out.jsonl: the file was truncated");
    check([&] { write_file(at("out.jsonl"), read_file(at("out.jsonl"))); }, "was replaced");
  }
}

TEST_CASE_FIXTURE(Resuming, "a prompt whose logits are NaN is a bad line, and gets no result") {
  // The sums of this embedding overflow in the first norm.
  for (int i = 0; i < 64; ++i) weights["wte.weight"].set('!' * 64 + i, 3e38);
  write_safetensors(at("tiny/model.safetensors"), weights);
  const Outcome outcome =
      tinyfuse({"generate", "tiny", "--prompts", "-", "-n", "1"}, "a\n\n!\nb\n");
  CHECK(outcome.status == 1);
  CHECK(contains(outcome.err, "stdin: line 3: "));
  CHECK(contains(outcome.err, "NaN"));
  const std::map<int, json> results = by_index(outcome.out);
  CHECK(results.size() == 2);
  CHECK(!results.contains(1));
}

}  // namespace
}  // namespace tinyfuse::testing
