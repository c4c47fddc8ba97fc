// Occupancy and the roofline.
#include "report/report.h"
#include "tests/testing.h"

#if __has_include(<cuda_occupancy.h>)
#include <cuda_occupancy.h>
#endif

namespace tinyfuse::testing {
namespace {

TEST_CASE("occupancy is bound by registers, shared memory, warps or blocks") {
  const auto blocks = [](int threads, int registers, int shared_bytes) {
    return occupancy_of({.threads = threads, .shared_bytes = shared_bytes}, registers, 90).blocks;
  };
  CHECK(blocks(256, 64, 0) == 4);
  CHECK(blocks(128, 32, 100 << 10) == 2);
  CHECK(blocks(1024, 24, 0) == 2);
  CHECK(blocks(32, 24, 0) == 32);
  CHECK(occupancy_of({.threads = 384}, 168, 90).fraction == 12.0 / 64);
}

#if __has_include(<cuda_occupancy.h>)
TEST_CASE("occupancy is that of NVIDIA's calculator") {
  struct Card {
    int capability;
    int threads;
    size_t shared_kibibytes;
  };
  for (const Card& card :
       {Card{75, 1024, 64}, {80, 2048, 164}, {86, 1536, 100}, {89, 1536, 100}, {90, 2048, 228}}) {
    cudaOccDeviceProp device;
    device.computeMajor = card.capability / 10;
    device.computeMinor = card.capability % 10;
    device.maxThreadsPerBlock = 1024;
    device.maxThreadsPerMultiprocessor = card.threads;
    device.regsPerBlock = device.regsPerMultiprocessor = 65536;
    device.warpSize = 32;
    device.numSms = 1;
    device.sharedMemPerBlock = 48 << 10;
    device.sharedMemPerMultiprocessor = card.shared_kibibytes << 10;
    device.reservedSharedMemPerBlock = card.capability >= 80 ? 1024 : 0;
    device.sharedMemPerBlockOptin =
        device.sharedMemPerMultiprocessor - device.reservedSharedMemPerBlock;
    for (const int threads : {32, 128, 256, 384}) {
      for (int registers = 16; registers <= 168; registers += 19) {
        for (const int shared_bytes : {0, 512, 4224, 20000, 33000, 64 << 10}) {
          cudaOccFuncAttributes function;
          function.maxThreadsPerBlock = threads;
          function.numRegs = registers;
          function.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
          function.maxDynamicSharedSizeBytes = shared_bytes;
          const cudaOccDeviceState state;
          cudaOccResult result;
          REQUIRE(cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &function, &state,
                                                          threads,
                                                          shared_bytes) == CUDA_OCC_SUCCESS);
          const KernelCode kernel{.threads = threads, .shared_bytes = shared_bytes};
          CHECK(occupancy_of(kernel, registers, card.capability).blocks ==
                result.activeBlocksPerMultiprocessor);
        }
      }
    }
  }
}
#endif

TEST_CASE("a kernel is held to the roof that binds it") {
  const Roofline roofline = roofline_of("card", 90, 100, 1000, 2e6);
  CHECK(roofline.tensor_flops == 4096e5);
  CHECK(roofline_of("NVIDIA GeForce RTX 4090", 89, 100, 1000, 1e6).tensor_flops == 512e5);
  const auto fraction = [&](Tier tier, double bytes, double flops) {
    const KernelCode kernel{.tier = tier};
    return fraction_of_roofline({.kernel = &kernel, .cost = {1, bytes, flops, 10.0}}, roofline);
  };
  CHECK(fraction(Tier::wgmma, 1e7, 1e6) == 0.5);
  CHECK(fraction(Tier::wgmma, 1e3, 1024e6) == 0.25);
  CHECK(fraction(Tier::plain, 1e3, 128e6) == 0.5);
}

}  // namespace
}  // namespace tinyfuse::testing
