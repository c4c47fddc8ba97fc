// NVRTC and the cubin cache, with the real library and no GPU.
#include "runtime/cuda/kernel_cache.h"

#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "runtime/cuda/nvrtc.h"
#include "support/hash.h"
#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

KernelCode storing(int value) {
  return {
      .name = "store",
      .source = fmt::format("extern \"C\" __global__ void store(int* to) {{ *to = {}; }}", value)};
}

struct Cache {
  Cache() {
    if (const std::string why = error_of([] { nvrtc(); }); why != "no error") skip_program(why);
    setenv("TINYFUSE_CACHE", folder.path.c_str(), 1);
    plan.kernels = {storing(1), storing(2)};
  }

  std::vector<Path> entries() const {
    return {std::filesystem::directory_iterator(folder.path),
            std::filesystem::directory_iterator()};
  }

  TemporaryFolder folder;
  Plan plan;
};

TEST_CASE_FIXTURE(Cache, "there is an entry for each source and architecture") {
  const std::vector<std::string> cubins = build_cubins(plan, {0, 1, 0});
  CHECK(cubins[0].substr(1, 3) == "ELF");
  CHECK(cubins[0] != cubins[1]);
  CHECK(cubins[0] == cubins[2]);
  CHECK(entries().size() == 2);
  plan.target = make_target("sm_80");
  CHECK(build_cubins(plan, {0})[0] != cubins[0]);
  CHECK(entries().size() == 3);
}

TEST_CASE_FIXTURE(Cache, "a sound entry is used, and a damaged one is rebuilt") {
  const std::string cubin = build_cubins(plan, {0})[0];
  const Path entry = entries().at(0);
  const std::string sound = read_file(entry);
  write_file(entry, "planted" + hash_hex("planted"));
  CHECK(build_cubins(plan, {0})[0] == "planted");
  for (const std::string& damaged : {std::string(), sound.substr(0, 100), "x" + sound.substr(1)}) {
    write_file(entry, damaged);
    CHECK(build_cubins(plan, {0})[0] == cubin);
    CHECK(read_file(entry) == sound);
  }
}

TEST_CASE_FIXTURE(Cache, "eight processes share one cache, even while its entries are damaged") {
  const std::vector<std::string> expected = build_cubins(plan, {0, 1});
  const std::vector<Path> files = entries();
  std::filesystem::remove_all(folder.path);
  std::array<pid_t, 8> children{};
  for (pid_t& child : children) {
    if ((child = fork()) != 0) continue;
    const bool is_right = build_cubins(plan, {0, 1}) == expected &&
                          truncate(files[getpid() % 2].c_str(), 100) == 0 &&
                          build_cubins(plan, {0, 1}) == expected;
    std::_Exit(is_right ? 0 : 1);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
  }
  CHECK(entries().size() == 2);
  CHECK(read_cached(plan.target, plan.kernels[0].source, "cubin") == expected[0]);
  CHECK(read_cached(plan.target, plan.kernels[1].source, "cubin") == expected[1]);
}

TEST_CASE_FIXTURE(Cache, "a cache that cannot be written is harmless") {
  write_file(folder.path / "file", "");
  setenv("TINYFUSE_CACHE", (folder.path / "file" / "cache").c_str(), 1);
  CHECK(build_cubins(plan, {0})[0] == compile_to_cubin(plan.kernels[0], plan.target).bytes);
}

TEST_CASE_FIXTURE(Cache, "source that does not compile gives NVRTC's log, and leaves no entry") {
  plan.kernels[0].source = "__global__ void store() { undeclared(); }";
  std::string message;
  try {
    build_cubins(plan, {0});
  } catch (const InternalError& error) {
    message = error.what();
  }
  CHECK(contains(message, "store.cu"));
  CHECK(contains(message, "undeclared"));
  CHECK(entries().empty());
}

TEST_CASE_FIXTURE(Cache, "an architecture that NVRTC lacks names the library") {
  plan.target.capability = 11;
  CHECK(contains(error_of([&] { build_cubins(plan, {0}); }),
                 nvrtc().path.string() + ") does not know sm_11"));
}

TEST_CASE_FIXTURE(Cache, "PTX is text") {
  const std::string ptx = compile_to_ptx(plan.kernels[0], plan.target);
  CHECK(contains(ptx, ".target sm_90a"));
  CHECK(ptx.find('\0') == std::string::npos);
}

}  // namespace
}  // namespace tinyfuse::testing
