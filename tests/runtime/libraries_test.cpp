// What a user is told when the driver or NVRTC cannot be used.
#include "runtime/cuda/driver.h"
#include "runtime/cuda/kernel_cache.h"
#include "runtime/cuda/nvrtc.h"
#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE("a library that is missing is named, with the variable that chose it") {
  const TemporaryFolder folder;
  const std::string absent = folder.path / "absent.so";
  setenv("TINYFUSE_DRIVER", absent.c_str(), 1);
  setenv("TINYFUSE_NVRTC", absent.c_str(), 1);
  CHECK(contains(error_of([] { find_gpu(0); }), "TINYFUSE_DRIVER names: " + absent));
  CHECK(contains(error_of([] { nvrtc(); }), "TINYFUSE_NVRTC names: " + absent));
}

TEST_CASE("a library that lacks a function is named, with the function") {
  setenv("TINYFUSE_DRIVER", "libm.so.6", 1);
  setenv("TINYFUSE_NVRTC", "libm.so.6", 1);
  CHECK(contains(error_of([] { driver(); }), "libm"));
  CHECK(contains(error_of([] { driver(); }), "no function cuInit"));
  CHECK(contains(error_of([] { nvrtc(); }), "no function nvrtcVersion"));
}

TEST_CASE("a cubin runs on later cards of its generation, unless it uses one card's instructions") {
  const auto runs = [](const char* arch, int capability) {
    return runs_on(make_target(arch), {.capability = capability});
  };
  CHECK(runs("sm_80", 86));
  CHECK(runs("sm_90a", 90));
  CHECK_FALSE(runs("sm_86", 80));
  CHECK_FALSE(runs("sm_80", 90));
  CHECK_FALSE(runs("sm_90a", 100));
  CHECK(runs("sm_87", 87));
  CHECK_FALSE(runs("sm_87", 89));  // a Jetson's on a desktop card
  CHECK_FALSE(runs("sm_86", 87));
  CHECK_FALSE(runs("sm_100", 101));
}

TEST_CASE("the cache's folder follows the environment") {
  setenv("TINYFUSE_CACHE", "/a", 1);
  setenv("XDG_CACHE_HOME", "/b", 1);
  setenv("HOME", "/c", 1);
  CHECK(kernel_cache_folder() == Path("/a"));
  unsetenv("TINYFUSE_CACHE");
  CHECK(kernel_cache_folder() == Path("/b/tinyfuse"));
  unsetenv("XDG_CACHE_HOME");
  CHECK(kernel_cache_folder() == Path("/c/.cache/tinyfuse"));
  unsetenv("HOME");
  CHECK_FALSE(kernel_cache_folder().has_value());
}

}  // namespace
}  // namespace tinyfuse::testing
