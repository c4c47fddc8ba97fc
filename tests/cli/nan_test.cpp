// NaN logits fail their own prompt, in each command.
#include "tests/cli/command.h"

namespace tinyfuse::testing {
namespace {

// Its logits are NaN after a byte below "A", and otherwise favour "z".
struct Spoiled : Cpu {
  Spoiled() {
    write_file(at("spoiled.json"), R"({"format": 1,
      "inputs": {"ids": {"dtype": "i32", "shape": ["batch", "tokens"]}},
      "nodes": [
        {"out": "root", "op": "sqrt", "in": [{"op": "cast", "in": [{"op": "sub", "in": ["ids", 65]}], "dtype": "f32"}]},
        {"out": "column", "op": "reshape", "in": ["root"], "shape": ["batch", "tokens", 1]},
        {"out": "is_z", "op": "eq", "in": [{"op": "iota", "size": 257}, 122]},
        {"out": "logits", "op": "add", "in": ["column", {"op": "cast", "in": ["is_z"], "dtype": "f32"}]}],
      "outputs": ["logits"]})");
  }

  Outcome run(const char* command, Words words) const {
    words.insert(words.begin(), {command, "spoiled.json", "--tokenizer", "tiny", "--json"});
    return tinyfuse(words);
  }
};

TEST_CASE_FIXTURE(Spoiled, "generate fails on NaN logits, and says why they may be") {
  CHECK(json::parse(run("generate", {"a", "-n", "2"}).out)["text"] == "zz");
  const Outcome bad = run("generate", {"a1"});
  CHECK(bad.status == 1);
  CHECK(bad.out.empty());
  CHECK(contains(bad.err, "logits are NaN or infinite. Most likely"));
}

TEST_CASE_FIXTURE(Spoiled, "score keeps the other lines' results when one has NaN logits") {
  write_file(at("lines.jsonl"), "{\"text\": \"az\"}\n{\"text\": \"a1z\"}\n{\"text\": \"azz\"}\n");
  const Outcome outcome = run("score", {"lines.jsonl"});
  CHECK(outcome.status == 1);
  CHECK(contains(outcome.err, "line 2: the model's logits are NaN"));
  const std::vector<json> lines = json_lines(outcome.out);
  REQUIRE(lines.size() == 3);
  CHECK(lines[0]["count"] == 1);
  CHECK(lines[1].contains("error"));
  CHECK(lines[2]["count"] == 2);
}

}  // namespace
}  // namespace tinyfuse::testing
