// `--tile` and `compile --tune` through the binary. Nothing here depends on which tile is faster.
#include "ir/eval/compare.h"
#include "tests/cli/command.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {
namespace {

constexpr const char* kLinear = R"({
  "format": 1,
  "inputs": {"x": {"dtype": "f16", "shape": [260, 128]}},
  "weights": {"w": {"dtype": "f16", "shape": [128, 72]}},
  "nodes": [
    {"out": "up", "op": "matmul", "in": ["x", "w"]},
    {"out": "y", "op": "relu", "in": ["up"]}
  ],
  "outputs": ["y"]
})";

struct Tiles : Sandbox {
  Tiles() {
    write_file(at("linear.json"), kLinear);
    write_safetensors(at("in"), {{"x", random_floats("x", DType::f16, {260, 128}, 0, 1)}});
    variables["TINYFUSE_CACHE"] = at("cache");
  }

  Tensor result_from(const std::string& model, Words words = {}) const {
    words.insert(words.begin(), {"run", model, "--weights", "random", "--input", "in", "-o", "y"});
    succeeds(words);
    return read_safetensors(at("y")).at("y");
  }

  Outcome tune(const std::string& graph = "linear.json", Words words = {}) const {
    words.insert(words.begin(),
                 {"compile", graph, "-o", "plan", "--tier", "mma", "--tune", "--candidates"});
    return succeeds(words);
  }

  json saved_options() const { return json::parse(read_file(at("plan/manifest.json")))["options"]; }

  // Tunes the graph, forgets the times, and gives the cache's entry for the second candidate.
  Path second_candidate_of(const std::string& graph) {
    const std::set<Path> before = files();
    tune(graph);
    Path found;
    for (const Path& file : files()) {
      if (before.contains(file) || file.parent_path() != at("cache")) continue;
      if (contains(read_file(file), "up_forward_2")) found = file;
      if (file.extension() == ".tuned") std::filesystem::remove(file);
    }
    REQUIRE_FALSE(found.empty());
    return found;
  }

  const bool has_tiles = require_gpu().capability >= 80;
};

// The first word of the first line that holds `part`.
std::string row_with(const std::string& table, const std::string& part) {
  const size_t start = table.find_first_not_of(' ', table.rfind('\n', table.find(part)) + 1);
  return table.substr(start, table.find(' ', start) - start);
}

TEST_CASE_FIXTURE(Tiles, "a tile that is set by hand is kept in the plan") {
  if (!has_tiles) return;
  succeeds({"compile", "linear.json", "-o", "plan", "--tier", "mma", "--tile", "up=128x64"});
  CHECK(contains(succeeds({"explain", "plan"}).out, "mma 128x64"));
  CHECK(contains(succeeds({"dump", "plan"}).out, "kTileRows = 128"));
  CHECK(compare(result_from("plan"), result_from("linear.json", {"--device", "cpu"})).error < 2e-3);
  refuses({"explain", "plan", "--tile", "64x64"}, {"--tile"});
  refuses({"explain", "linear.json", "--tile", "big"}, {"\"big\" is not a tile"}, 2);
  CHECK(contains(tune("plan").err, "no kernel is left"));
  CHECK(contains(succeeds({"explain", "plan"}).out, "mma 128x64"));
}

TEST_CASE_FIXTURE(Tiles, "the tuner keeps its winner in the plan and in the cache") {
  if (!has_tiles) return;
  const Outcome first = tune();
  for (const char* part : {"forward: up 260x72x128", "128x128", "stages=3", "split=2", "untuned"})
    CHECK_MESSAGE(contains(first.out, part), first.out);
  CHECK_FALSE(contains(first.err, "left out"));
  const json options = saved_options();
  CHECK(options["tuned"] == json{{"forward: up 260x72x128", row_with(first.out, "kept")}});
  CHECK(compare(result_from("plan"), result_from("linear.json", {"--device", "cpu"})).error < 2e-3);

  const Outcome again = tune();
  CHECK(contains(again.err, "1 from the cache"));
  CHECK(again.out.substr(again.out.find('\n')) == first.out.substr(first.out.find('\n')));
  CHECK(saved_options() == options);

  const std::string plan = read_file(at("plan/plan.json"));
  hide("TINYFUSE_DRIVER");
  succeeds({"compile", "plan", "-o", "rebuilt"});
  CHECK(read_file(at("rebuilt/plan.json")) == plan);
  refuses({"compile", "linear.json", "-o", "plan", "--tune"}, {"--tune needs a GPU"});
  refuses({"compile", "linear.json", "-o", "plan", "--candidates"}, {"--tune"}, 2);
}

TEST_CASE_FIXTURE(Tiles, "the tuner tries a norm in its matmuls, and a plan keeps one") {
  if (!has_tiles) return;
  write_file(at("norm.json"), R"({
    "format": 1,
    "inputs": {"x": {"dtype": "f16", "shape": [260, 128]}},
    "weights": {"v": {"shape": [128, 64]}, "w": {"shape": [64, 8]}, "gain": {"shape": [64]},
                "shift": {"shape": [64]}},
    "nodes": [
      {"out": "down", "op": "matmul", "in": [{"op": "cast", "in": ["x"], "dtype": "f32"}, "v"]},
      {"out": "n", "op": "layer_norm", "in": ["down", "gain", "shift"], "eps": 1e-5},
      {"out": "y", "op": "matmul", "in": ["n", "w"]}
    ],
    "outputs": ["y"]
  })");
  const Outcome tuned = tune("norm.json", {"--dtype", "f16", "--tile", "y=64x64"});
  CHECK(row_with(tuned.out, "norm") == "norm");
  CHECK_FALSE(contains(tuned.err, "left out"));
  succeeds({"compile", "norm.json", "-o", "plan", "--dtype", "f16", "--tile", "down=norm"});
  succeeds({"compile", "plan", "-o", "rebuilt"});
  CHECK_FALSE(contains(succeeds({"explain", "rebuilt"}).out, "rows"));
  CHECK(compare(result_from("plan"), result_from("norm.json", {"--device", "cpu"})).error < 2e-3);
}

// The cache is made to hand out another graph's kernel for one tile, as a faulty template would.
TEST_CASE_FIXTURE(Tiles, "a candidate that computes the wrong thing gets no time") {
  if (!has_tiles) return;
  std::string other = kLinear;
  write_file(at("other.json"), other.replace(other.find("relu"), 4, "abs"));
  const std::string wrong = read_file(second_candidate_of("other.json"));
  write_file(second_candidate_of("linear.json"), wrong);
  const Outcome outcome = tune();
  REQUIRE(contains(outcome.out, "gives another result"));
  const std::string faulty = row_with(outcome.out, "gives another result");
  CHECK(row_with(outcome.out, "kept") != faulty);
  CHECK(contains(outcome.err, faulty + " is left out"));
}

}  // namespace
}  // namespace tinyfuse::testing
