// Plans, generation and `check` through the binary, on the simulator or a GPU.
#include "ir/eval/compare.h"
#include "support/hash.h"
#include "tests/cli/command.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {
namespace {

struct OnGpu : Sandbox {
  OnGpu() { require_gpu(); }
};

TEST_CASE_FIXTURE(OnGpu, "generation in f32 gives the CPU's tokens, up to the context limit") {
  for (const Words& sampling : {Words{}, Words{"--top-k", "20", "--top-p", "0.9", "--seed", "3"},
                                Words{"--repetition-penalty", "1.3"}}) {
    for (const char* prompt : {"a", "hello"}) {
      const auto result_on = [&](const char* device) {
        Words words = {"generate", "tiny", prompt, "--dtype", "f32", "--device", device};
        words.insert(words.end(), sampling.begin(), sampling.end());
        return result_of(words);
      };
      check_same_completion(result_on("cuda"), result_on("cpu"));
    }
  }
}

TEST_CASE_FIXTURE(OnGpu, "scores are the CPU's, also from a plan with no NVRTC") {
  const std::string file = R"({"text": "Of shoes and ships and sealing wax, of cabbages"}
    {"context": "the time", "continuation": " has"}
    {"text": "walrus and"})";
  const auto scores_of = [&](Words words) {
    words.insert(words.begin(), "score");
    words.insert(words.end(), {"-", "--json"});
    return json_lines(succeeds(words, file).out);
  };
  const std::vector<json> expected = scores_of({"tiny", "--device", "cpu"});
  const auto check = [&](const std::vector<json>& actual, double bound) {
    REQUIRE(actual.size() == 3);
    for (size_t i = 0; i < actual.size(); ++i) {
      CHECK(actual[i]["count"] == expected[i]["count"]);
      CHECK(actual[i]["logprob"].get<double>() ==
            doctest::Approx(expected[i]["logprob"].get<double>()).epsilon(bound));
    }
  };
  check(scores_of({"tiny", "--device", "cuda"}), 2e-3);
  succeeds({"compile", "tiny", "-o", "plan", "--dtype", "f32"});
  hide("TINYFUSE_NVRTC");
  check(scores_of({"plan"}), 1e-5);
}

TEST_CASE_FIXTURE(OnGpu, "with no cache, generation recomputes on the GPU") {
  write_file(at("uncached.json"), kUncachedGraph);
  CHECK(succeeds({"generate", "uncached.json", "ba", "-n", "3", "--tokenizer", "tiny", "--device",
                  "cuda"})
            .out == "bacde\n");
}

TEST_CASE_FIXTURE(OnGpu,
                  "a plan generates from anywhere with no NVRTC, and never falls back unasked") {
  const json expected = result_of({"generate", "tiny", "hello", "-n", "8", "--dtype", "f32"});
  succeeds({"compile", "tiny", "-o", "plan", "--dtype", "f32"});
  std::filesystem::rename(at("plan"), at("tiny/moved"));
  hide("TINYFUSE_NVRTC");
  CHECK(result_of({"generate", "tiny/moved", "hello", "-n", "8", "--dtype", "f32"}) == expected);
  CHECK(result_of({"explain", "tiny/moved"}) == result_of({"explain", "tiny", "--dtype", "f32"}));
  refuses({"generate", "tiny/moved", "a", "--dtype", "f16"}, {"--dtype"});
  refuses({"generate", "tiny/moved", "a", "--set", "n_layer=2"}, {"--set n_layer"});
  refuses({"generate", "tiny", "a"}, {"NVRTC", "--device cpu"});
  succeeds({"explain", "tiny/moved", "--max-context", "24"});
  refuses({"explain", "tiny/moved", "--dim", "batch=2"}, {"2 rows", "larger --max-batch"});
  hide("TINYFUSE_DRIVER");
  refuses({"generate", "tiny/moved", "a"}, {"absent.so", "--device cpu"});
  check_same_completion(
      result_of({"generate", "tiny/moved", "hello", "-n", "8", "--device", "cpu"}), expected);

  std::filesystem::rename(at("tiny/moved"), at("plan"));
  std::filesystem::rename(at("tiny"), at("elsewhere"));
  Words words = {"generate", "plan", "hello", "-n", "8", "--device", "cpu"};
  refuses(words, {"no longer at", "tiny", "--weights"});
  words.insert(words.end(), {"--weights", "elsewhere"});
  check_same_completion(result_of(words), expected);
  config["layer_norm_epsilon"] = 0.5;
  write_file(at("elsewhere/config.json"), config.dump());
  refuses(words, {"elsewhere", "another model"});
  std::filesystem::rename(at("elsewhere"), at("tiny"));
  refuses({"generate", "plan", "a", "--device", "cpu"}, {"tiny/config.json", "another model"});
}

TEST_CASE_FIXTURE(OnGpu, "a plan remembers its quantization and schedule, and can take the other") {
  if (require_gpu().capability != 90) return;
  succeeds({"compile", "tiny", "-o", "plan", "--dtype", "f32", "--quantize", "int8", "--schedule",
            "launches"});
  const auto schedule_of = [&](Words words) {
    words.insert(words.begin(), {"explain", "plan", "--dim", "tokens=1"});
    return result_of(words)["schedule"]["name"];
  };
  CHECK(schedule_of({}) == "launches");
  CHECK(schedule_of({"--schedule", "auto"}) == "persistent");
  CHECK(contains(succeeds({"dump", "plan"}).out, "using Weight = i8"));
  refuses({"generate", "plan", "a", "--cache-dtype", "fp8"}, {"another --cache-dtype"});
  hide("TINYFUSE_NVRTC");
  check_same_completion(
      result_of({"generate", "plan", "hello", "-n", "8", "--schedule", "persistent"}),
      result_of({"generate", "plan", "hello", "-n", "8", "--quantize", "int8"}));
}

TEST_CASE_FIXTURE(OnGpu, "a plan remembers its FP8 cache") {
  succeeds({"compile", "tiny", "-o", "plan", "--cache-dtype", "fp8", "--tier", "plain"});
  CHECK(contains(succeeds({"dump", "plan", "--program", "decode"}).out, "using Stored = f8"));
  hide("TINYFUSE_NVRTC");
  check_same_completion(
      result_of({"generate", "plan", "hello", "-n", "3"}),
      result_of({"generate", "plan", "hello", "-n", "3", "--cache-dtype", "fp8"}));
}

TEST_CASE_FIXTURE(OnGpu, "compile replaces only a plan, and a damaged plan is refused") {
  refuses({"compile", "identity.json", "-o", "tiny"}, {"tiny", "empty folder"});
  refuses({"compile", "identity.json", "-o", "x.safetensors"}, {"x.safetensors"});
  succeeds({"compile", "identity.json", "-o", "plan"});
  const Words run = {"run", "plan", "--input", "x.safetensors", "--output", "y.safetensors"};
  for (const Path& file : files()) {
    if (!contains(file, "/plan/") || !file.has_extension() || file.extension() == ".cu") continue;
    const std::string bytes = read_file(file);
    write_file(file, bytes.substr(0, bytes.size() / 2));
    refuses(run, {file.filename(), "damaged"});
    write_file(file, bytes);
  }
  const std::string manifest = read_file(at("plan/manifest.json"));
  json edited = json::parse(manifest);
  edited["options"]["dtype"] = "f16";
  write_file(at("plan/manifest.json"), edited.dump());
  refuses(run, {"manifest.json", "changed"});
  write_file(at("plan/manifest.json"), "");
  refuses({"compile", "identity.json", "-o", "plan"}, {"manifest.json", "damaged"});
  write_file(at("plan/manifest.json"), manifest);
  write_file(at("plan/plan.json"), "");
  succeeds({"compile", "plan", "-o", "plan"});
  succeeds(run);
  CHECK(compare(read_safetensors(at("y.safetensors")).at("y"),
                random_floats("", DType::f32, {3, 8}, 1, 0))
            .error < 1e-6);
  write_file(at("plan/kernels/notes.txt"), "mine");
  refuses({"compile", "identity.json", "-o", "plan"}, {"notes.txt"});
}

TEST_CASE_FIXTURE(OnGpu, "an id out of range is refused, and writes no output") {
  const Tensor ids = Tensor::zeros(DType::i32, {1, 5});
  ids.set(3, int64_t{100000});
  write_safetensors(at("ids.safetensors"), {{"ids", ids}});
  refuses({"run", "tiny", "--input", "ids.safetensors", "-o", "out", "--dtype", "f32"},
          {"out of range"});
}

TEST_CASE_FIXTURE(OnGpu, "check passes a language model in prefill and through the cache") {
  const std::string out = succeeds({"check", "tiny", "--dim", "tokens=9", "--dim", "batch=2"}).out;
  for (const char* part : {"output \"logits\"", "in prefill", "through the cache", "agrees"}) {
    CHECK(contains(out, part));
  }
  CHECK(contains(succeeds({"check", "identity.json", "--input", "x.safetensors"}).out, "rows=3"));
}

TEST_CASE_FIXTURE(OnGpu,
                  "a cubin that the driver cannot load gives the driver's version and a way out") {
  variables["TINYFUSE_CACHE"] = at("cache");
  succeeds({"compile", "identity.json", "-o", "plan"});
  const std::string foreign(256, 'x');
  write_file(std::filesystem::directory_iterator(at("cache"))->path(), foreign + hash_hex(foreign));
  refuses({"run", "identity.json", "--input", "x.safetensors", "-o", "y"},
          {"driver is for CUDA", "TINYFUSE_NVRTC"});
}

// The cache is made to hand out another graph's kernel, as a faulty compiler would.
TEST_CASE_FIXTURE(OnGpu, "check names a kernel that computes the wrong thing") {
  const auto entry_of = [&](const std::string& graph) {
    variables["TINYFUSE_CACHE"] = at(graph + ".cache");
    succeeds({"check", graph});
    return std::filesystem::directory_iterator(at(graph + ".cache"))->path();
  };
  std::string other = kIdentityGraph;
  write_file(at("other.json"), other.replace(other.find("cos"), 3, "sin"));
  const std::string wrong = read_file(entry_of("other.json"));
  write_file(entry_of("identity.json"), wrong);
  refuses({"check", "identity.json"}, {"launch 1", "kernel", "differs"});
}

}  // namespace
}  // namespace tinyfuse::testing
