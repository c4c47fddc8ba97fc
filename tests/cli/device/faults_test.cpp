// Plans that meet a full disk, a kill, another version of tinyfuse, or names that lead outside.
#include <poll.h>
#include <sys/inotify.h>
#include <sys/resource.h>

#include <csignal>

#include "support/hash.h"
#include "tests/cli/command.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {
namespace {

using Saved = nlohmann::ordered_json;

constexpr const char* kScaleGraph = R"({
  "format": 1,
  "inputs": {"x": {"dtype": "f32", "shape": ["rows", 8]}},
  "weights": {"w": {"shape": [8]}},
  "nodes": [{"out": "y", "op": "mul", "in": ["x", "w"]}],
  "outputs": ["y"]
})";

struct Bundled : Sandbox {
  Bundled() {
    require_gpu();
    write_file(at("scale.json"), kScaleGraph);
    succeeds(compile);
    expected = output();
  }

  std::string output(const std::string& note = "") const {
    const std::string said = succeeds(run).err;
    CHECK(contains(said, note));
    CHECK(contains(said, "another version") == !note.empty());
    return read_file(at("y"));
  }

  // Changes a file as the program that wrote the plan could have, checksum and all.
  void rewrite(const std::string& name, const std::function<void(Saved&)>& change) const {
    const Path file = at("plan") / name;
    Saved content = Saved::parse(read_file(file));
    change(content);
    write_file(file, content.dump());
    if (name == "manifest.json") return;
    rewrite("manifest.json",
            [&](Saved& manifest) { manifest["checksums"][name] = hash_hex(read_file(file)); });
  }

  Words compile = {"compile", "scale.json", "--weights", "random", "--bundle", "-o", "plan"};
  Words run = {"run", "plan", "--input", "x.safetensors", "-o", "y"};
  std::string expected;
};

TEST_CASE_FIXTURE(Bundled, "a full disk leaves the old plan whole, and nothing else") {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit less_than_a_kernel{1000, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &less_than_a_kernel);
  meanwhile = [&](pid_t) { setrlimit(RLIMIT_FSIZE, &usual); };
  refuses(compile, {"plan/", "cannot write"});
  CHECK(output() == expected);
}

TEST_CASE_FIXTURE(Bundled,
                  "a kill as the writing starts leaves a whole plan, and no lasting litter") {
  const std::set<Path> before = files();
  pollfd watch{inotify_init1(IN_CLOEXEC), POLLIN};
  inotify_add_watch(watch.fd, folder.path.c_str(), IN_CREATE);
  meanwhile = [&](pid_t child) {
    CHECK(poll(&watch, 1, 60000) == 1);
    kill(child, SIGKILL);
  };
  tinyfuse(compile);
  close(watch.fd);
  meanwhile = [](pid_t) {};
  CHECK(output() == expected);
  CHECK(files() == before);
}

TEST_CASE_FIXTURE(Bundled,
                  "a plan for another version's runtime is compiled again from its graph") {
  rewrite("plan.json", [](Saved& plan) {
    plan["layout"] = 0;
    plan["programs"] = "in some other form";
    plan["weights"]["requirements"] = Saved::array();
  });
  for (const Path& file : files()) {
    if (file.extension() == ".cubin") write_file(file, "for another runtime");
  }
  CHECK(output("compiled again") == expected);
  hide("TINYFUSE_NVRTC");
  refuses(run, {"another version", "needs NVRTC"});
  variables.erase("TINYFUSE_NVRTC");
  succeeds({"compile", "plan", "-o", "plan"});
  CHECK(output() == expected);

  rewrite("plan.json", [](Saved& plan) {
    plan["layout"] = 0;
    plan["weights"]["nodes"][0]["name"] = "another weight";
  });
  refuses(run, {"another form", "--weights"});
  run.insert(run.end(), {"--weights", "random"});
  CHECK(output("compiled again") == expected);
}

TEST_CASE_FIXTURE(Bundled, "a plan of a newer format is refused, and is not replaced") {
  for (const char* file : {"plan.json", "graph.json", "manifest.json"}) {
    rewrite(file, [](Saved& content) { content["format"] = 2; });
    refuses(run, {file, "format 2 is newer", "Upgrade"});
  }
  refuses(compile, {"newer format"});
}

TEST_CASE_FIXTURE(Bundled, "no name in a plan's files leads out of its folder") {
  rewrite("plan.json", [](Saved& plan) { plan["kernels"][0]["name"] = "../../outside"; });
  refuses(run, {"plan.json", "../../outside", "no C name"});
  const std::string sound = read_file(at("plan/manifest.json"));
  for (const std::string& name : Words{"kernels/../../scale.json", at("scale.json")}) {
    rewrite("manifest.json", [&](Saved& manifest) { manifest["checksums"][name] = "0"; });
    refuses(run, {"manifest.json", "outside the folder"});
    write_file(at("plan/manifest.json"), sound);
  }
}

TEST_CASE_FIXTURE(Bundled, "a plan whose files are whole but make no sense is refused") {
  rewrite("weights.json", [](Saved& offsets) { offsets.front() = -8; });
  refuses(run, {"weights.bin", "lacks the weight"});
  rewrite("plan.json", [](Saved& plan) { plan["weights"]["nodes"][0]["name"] = "other"; });
  refuses(run, {"plan.json", "another graph"});
  rewrite("manifest.json", [](Saved& manifest) { manifest["options"]["multiprocessors"] = 0; });
  refuses(run, {"manifest.json", "damaged", "from 1"});
  write_file(at("plan/manifest.json"),
             R"({"other_targets": )" + std::string(100000, '[') + std::string(100000, ']') + "}");
  refuses(run, {"manifest.json", "damaged", "nest"});
}

}  // namespace
}  // namespace tinyfuse::testing
