// Users are told when attention is left unfused.
#include "tests/cli/command.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE_FIXTURE(Sandbox, "run, dump and explain say why attention is not fused") {
  write_file(at("near.json"), R"({"format": 1,
    "inputs": {"x": {"dtype": "f32", "shape": ["rows", 8]}},
    "nodes": [
      {"out": "s", "op": "matmul", "in": ["x", {"op": "transpose", "in": ["x"]}]},
      {"out": "p", "op": "softmax", "in": ["s"]},
      {"out": "y", "op": "matmul", "in": ["p", "x"]}],
    "outputs": ["y", "p"]})");
  const std::string note = R"("y" looks like attention but is not fused: "p" is needed elsewhere)";
  CHECK(contains(succeeds({"explain", "near.json"}).out, note));
  CHECK(contains(succeeds({"dump", "near.json"}).err, note));
  const Outcome run = succeeds({"run", "near.json", "--device", "cpu", "--input", "x.safetensors",
                                "--output", "y.safetensors"});
  CHECK(contains(run.err, note));
}

}  // namespace
}  // namespace tinyfuse::testing
