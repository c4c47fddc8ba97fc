// NVRTC and the cubin cache, with the real library and no GPU.
#include "runtime/kernel_cache.h"

#include <future>

#include "runtime/nvrtc.h"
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

TEST_CASE_FIXTURE(Cache, "writers that race for an entry leave one that is whole") {
  std::vector<std::future<std::string>> writers(4);
  for (auto& writer : writers) {
    writer = std::async(std::launch::async, [&] { return build_cubins(plan, {0})[0]; });
  }
  const std::string cubin = compile_to_cubin(plan.kernels[0], plan.target).bytes;
  for (auto& writer : writers) CHECK(writer.get() == cubin);
  REQUIRE(entries().size() == 1);
  CHECK(read_file(entries()[0]) == cubin + hash_hex(cubin));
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
