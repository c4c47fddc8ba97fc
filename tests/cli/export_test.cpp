// What `export` writes and refuses. tests/shipping builds and runs such projects.
#include "tests/cli/command.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE_FIXTURE(Cpu, "an export needs no GPU or NVRTC, and carries the runtime's own launcher") {
  succeeds({"export", "tiny", "-o", "project", "--name", "tiny"});
  for (const char* file : {"runtime/launcher.cpp", "runtime/stepper.cpp"})
    CHECK(read_file(at("project/src") / file) == read_file(Path(TINYFUSE_SOURCE_DIR) / file));
  CHECK(contains(read_file(at("project/include/tiny.h")), "int tiny_prefill("));
  succeeds({"export", "identity.json", "-o", "plain"});
  CHECK(!contains(read_file(at("plain/include/model.h")), "prefill"));
}

TEST_CASE_FIXTURE(Cpu, "an export replaces nothing, and needs weights and a name that C allows") {
  refuses({"export", "tiny", "-o", "tiny"}, {"new or empty"});
  refuses({"export", "tiny", "-o", "identity.json"}, {"new or empty"});
  refuses({"export", TINYFUSE_SOURCE_DIR "/models/gpt2.json", "-o", "out"}, {"--weights"});
  write_file(at("nul.json"),
             R"({"format": 1, "inputs": {"x\u0000a": {"dtype": "f32", "shape": [2]}},
    "nodes": [{"out": "y", "op": "neg", "in": ["x\u0000a"]}], "outputs": ["y"]})");
  refuses({"export", "nul.json", "-o", "out"}, {"NUL"});
  for (const char* name : {"2x", "a-b", "../a", "A"})
    refuses({"export", "tiny", "-o", "out", "--name", name}, {"--name"}, 2);
  refuses({"export", "tiny", "-o", "out", "--arch", "80", "--arch", "90"}, {"--arch"}, 2);
}

}  // namespace
}  // namespace tinyfuse::testing
