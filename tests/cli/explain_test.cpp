// `explain` and `dump`, on a machine with no GPU.
#include "tests/cli/command.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE_FIXTURE(Cpu, "dump and explain need no weights, and dump keeps a folder's other files") {
  std::filesystem::remove(at("tiny/model.safetensors"));
  CHECK(contains(succeeds({"dump", "tiny", "--stage", "lowered"}).out, "wte.weight"));
  CHECK(contains(succeeds({"dump", "identity.json", "--stage", "fused"}).out, "sin"));
  succeeds({"dump", "tiny", "-o", "tiny"});
  CHECK(contains(read_file(at("tiny/kernels.cu")), "__global__"));
  CHECK(has("tiny/config.json"));
  CHECK(contains(succeeds({"explain", "tiny"}).out, "predicted"));
  CHECK(contains(succeeds({"explain", "tiny", "--dim", "batch=4"}).out, "batch=4"));
  refuses({"explain", "tiny", "--dim", "tokens=25"}, {"25", "24"});
  refuses({"explain", "tiny", "--dim", "rows=1"}, {"rows", "batch, tokens"});
}

TEST_CASE_FIXTURE(Cpu, "explain gives each launch, at the sizes asked for") {
  const json kernels = result_of({"explain", "identity.json", "--dim", "rows=10"})["kernels"];
  REQUIRE(kernels.size() == 1);
  CHECK(kernels[0]["kind"] == "map");
  CHECK(kernels[0]["bytes"] == 2 * 10 * 8 * 4);
  CHECK(kernels[0]["flops"] > 0);
  CHECK(contains(kernels[0]["ops"].dump(), "\"cos\""));
  CHECK(result_of({"explain", "identity.json", "--dim", "rows=0"})["kernels"].empty());
}

TEST_CASE_FIXTURE(Cpu, "explain says which schedule a decode step has, and why") {
  Words words = {"explain", "tiny", "--dim", "tokens=1"};
  const std::string text = succeeds(words).out;
  for (const char* part : {"schedule: persistent", "predicted to take", "h.0.mlp.up"})
    CHECK(contains(text, part));
  const json chosen = result_of(words);
  REQUIRE(chosen["kernels"].size() == 1);
  CHECK(chosen["kernels"][0]["kind"] == "persistent");
  CHECK(chosen["kernels"][0]["stages"].back()["kind"] == "sample");

  words.insert(words.end(), {"--schedule", "launches"});
  const json forced = result_of(words);
  CHECK(forced["kernels"].size() > 5);
  CHECK(forced["schedule"]["name"] == "launches");
  CHECK(contains(forced["schedule"]["reason"], "--schedule"));
  CHECK(contains(succeeds({"explain", "tiny", "--dim", "tokens=1", "--arch", "sm_75"}).out,
                 "needs sm_80"));
  refuses({"explain", "tiny", "--arch", "sm_75", "--schedule", "persistent"}, {"needs sm_80"});
}

TEST_CASE_FIXTURE(Cpu, "explain groups equal layers, and totals the same call at each level") {
  for (const char* program : {"prefill", "decode", "score", "forward"}) {
    INFO(std::string(program));
    const Words words = {"explain",   "tiny",  "--set",      "n_layer=6",
                         "--program", program, "--schedule", "launches"};
    const json report = result_of(words);
    int64_t bytes = 0;
    std::map<int, int> sizes;
    for (const json& kernel : report["kernels"]) {
      CHECK(kernel["nodes"].empty() == (kernel["bytes"] == 0));  // as after a bad index
      CHECK(kernel["boundary"].is_null() == (bytes == 0));
      CHECK(kernel["intensity"] ==
            kernel["flops"].get<double>() / std::max(kernel["bytes"].get<double>(), 1.0));
      CHECK_FALSE(kernel.contains("measured"));
      bytes += kernel["bytes"].get<int64_t>();
      ++sizes[kernel["group"]];
    }
    CHECK(2 * sizes.size() < report["kernels"].size());
    const json& totals = report["totals"];
    CHECK(totals["fully_fused"]["bytes"] == bytes);
    CHECK(totals["fully_fused"]["launches"] == report["kernels"].size());
    CHECK(totals["attention_fused"]["bytes"] > bytes);
    CHECK(totals["unfused"]["bytes"] > totals["attention_fused"]["bytes"]);
    CHECK(totals["unfused"]["flops"] ==
          doctest::Approx(totals["fully_fused"]["flops"]).epsilon(0.1));
    Words apart = words;
    apart.insert(apart.end(), {"--disable", "fuse"});
    CHECK(result_of(apart)["totals"] == totals);
  }
  refuses({"explain", "identity.json", "--program", "score"}, {"only a language model"});
  refuses({"explain", "tiny", "--program", "decode", "--dim", "tokens=2"}, {"one token"});
  refuses({"explain", "tiny", "--program", "decode", "--disable", "cache"}, {"KV cache"});
}

TEST_CASE_FIXTURE(Cpu, "explain does without NVRTC, and cannot measure without a GPU") {
  const json report = result_of({"explain", "identity.json"});
  CHECK(report["kernels"][0]["registers"].is_null());
  CHECK(contains(report["notes"][0], "NVRTC"));
  refuses({"explain", "identity.json", "--measure", "--html", "page.html"},
          {"--measure needs a GPU"});
  refuses({"explain", "identity.json", "--html", "absent/page.html"}, {"absent/page.html"});
}

TEST_CASE_FIXTURE(Cpu, "explain notes a kernel that moves much memory on little of the card") {
  // Attention on plain threads has a block for each tile of queries, however many keys there are.
  write_file(at("long.json"), R"({"format": 1, "inputs": {
    "q": {"dtype": "f32", "shape": ["queries", 64]}, "k": {"dtype": "f32", "shape": [64, "keys"]},
    "v": {"dtype": "f32", "shape": ["keys", 64]}},
    "nodes": [{"out": "y", "op": "matmul", "in": [
      {"op": "softmax", "in": [{"op": "matmul", "in": ["q", "k"]}]}, "v"]}], "outputs": ["y"]})");
  const auto call = [](const char* queries, const char* keys) -> Words {
    return {"explain", "long.json", "--arch", "sm_75", "--dim", queries, "--dim", keys};
  };
  const char* const note = "under a quarter of the card";
  Words idle = call("queries=64", "keys=40000");
  CHECK(contains(result_of(idle)["notes"].back(), "\"y\" moves 20.5 MB with "));
  CHECK(contains(succeeds(idle).out, note));
  idle.insert(idle.end(), {"--html", "a.html"});
  succeeds(idle);
  CHECK(contains(read_file(at("a.html")), note));
  CHECK_FALSE(contains(succeeds(call("queries=64", "keys=10000")).out, note));
  CHECK_FALSE(contains(succeeds(call("queries=16384", "keys=40000")).out, note));
}

TEST_CASE_FIXTURE(Cpu, "the page of a decode step says which schedule it has") {
  succeeds({"explain", "tiny", "--dim", "tokens=1", "--schedule", "launches", "--html", "a.html"});
  CHECK(contains(read_file(at("a.html")), "<li>Schedule: launches ("));
}

TEST_CASE_FIXTURE(Cpu, "explain keeps the model's file, and names cannot steer a terminal") {
  refuses({"explain", "identity.json", "--html", "./identity.json"}, {"the model itself"});
  CHECK(read_file(at("identity.json")) == kIdentityGraph);
  write_file(at("odd.json"), R"({"format": 1, "inputs": {"x": {"dtype": "f32", "shape": [8]}},
    "nodes": [{"out": "名\u001b[2J\n\u202e\u0085é", "op": "sin", "in": ["x"]}],
    "outputs": ["名\u001b[2J\n\u202e\u0085é"]})");
  for (const char* command : {"explain", "dump"}) {
    const std::string out = succeeds({command, "odd.json"}).out;
    CHECK(contains(out, "名?[2J???é = sin(x)"));
    CHECK_FALSE(contains(out, "\x1b"));
  }
}

TEST_CASE_FIXTURE(Cpu, "dump prints the IR after each pass that --help lists") {
  const std::string help = succeeds({"--help"}).out;
  const std::string all = succeeds({"dump", "tiny", "--stage", "passes"}).out;
  for (const char* pass :
       {"simplify", "attention", "cache", "hoist", "fuse", "persistent", "memory"}) {
    CHECK(contains(help, fmt::format("\n  {} ", pass)));
    CHECK(contains(all, fmt::format(", after {} ----\n", pass)));
  }
  CHECK_FALSE(contains(succeeds({"dump", "tiny", "--stage", "simplify"}).out, "= attention("));
  CHECK(contains(succeeds({"dump", "tiny", "--stage", "attention"}).out, "= attention("));
  const std::string of_score =
      succeeds({"dump", "tiny", "--stage", "passes", "--program", "score"}).out;
  CHECK(contains(of_score, "score graph, after scoring"));
  CHECK_FALSE(contains(of_score, "step graph"));
  const std::string packed =
      succeeds({"dump", "tiny", "--stage", "cache", "--dim", "batch=2", "--dim", "tokens=5"}).out;
  for (const char* part : {"packed step graph, after cache", "offsets", "$pages", "$pool_pages"})
    CHECK_MESSAGE(contains(packed, part), part);
  const std::string explained = succeeds({"explain", "tiny", "--dim", "batch=2"}).out;
  for (const char* part : {"packed prefill", "table of cache pages", "found by their offsets"})
    CHECK_MESSAGE(contains(explained, part), part);
  succeeds({"dump", "identity.json", "--stage", "passes", "-o", "steps"});
  CHECK(has("steps/01-graph-simplify.txt"));
  refuses({"dump", "identity.json", "--stage", "cache"}, {"cache does not run here"});
  refuses({"dump", "identity.json", "--stage", "fusion"}, {"fused", "passes", "fold_norms"}, 2);
}

TEST_CASE_FIXTURE(Cpu, "the dump of one program has no other's kernels or templates") {
  const std::string prefill =
      succeeds({"dump", "tiny", "--program", "prefill", "--set", "n_layer=2"}).out;
  CHECK(contains(prefill, "attention_wgmma("));
  CHECK_FALSE(contains(prefill, "persistent_steps"));
  succeeds({"dump", "tiny", "--dim", "tokens=1", "--schedule", "persistent", "-o", "step"});
  CHECK(contains(read_file(at("step/kernels/steps_decode.cu")), "persistent_steps("));
  CHECK_FALSE(contains(read_file(at("step/kernels.cu")), "DEFINE_WGMMA"));
}

}  // namespace
}  // namespace tinyfuse::testing
