// Each kind of fault that the simulator is there to catch, beside the same kernel without it.
#include <algorithm>
#include <cmath>

#include "runtime/cuda/nvrtc.h"
#include "tests/instructions/rig.h"

using namespace tinyfuse;
using namespace tinyfuse::testing;

namespace {

struct Faults : Rig {
  Faults() : Rig(simulated_kernels()) {}

  static std::string simulated_kernels() {
    if (!is_simulated(require_gpu())) skip_program("faulty kernels are only for the simulator");
    return "faults.cu";
  }

  template <class... Arguments>
  std::string outcome(const std::string& kernel, const Grid& grid, const Arguments&... arguments) {
    return error_of([&] { launch(kernel, grid, arguments...); });
  }

  cuda::TensorMap square(cuda::Address base, uint64_t rows = 64) {
    return tensor_map(base, {64, rows, 1}, {128, 8192}, {64, 64, 1});
  }
};

void check_says(const std::string& message, const std::string& part) {
  CHECK_MESSAGE(contains(message, part), message, " should say: ", part);
}

}  // namespace

TEST_CASE_FIXTURE(Faults, "an access out of bounds is reported with its thread, and is survived") {
  const auto from = upload<int>({1, 2, 3});
  const auto to = allocate(12);
  const auto copy = [&](int read, int write, int staged) {
    return outcome("copy_one", {4, 64, 16}, from, to, read, write, staged);
  };
  check_says(copy(3, 0, 0),
             "kernel copy_one, block 2, thread 37: out of bounds: reads 4 bytes at offset 12 of a "
             "global allocation of 12 bytes");
  check_says(copy(0, -1, 0), "out of bounds: writes 4 bytes at offset -4 of a global");
  check_says(copy(0, 0, 4), "writes 4 bytes at offset 16 of the block's 16 bytes of shared memory");
  check_says(copy(1 << 30, 0, 0), "out of bounds");
  check_says(outcome("copy_one", {4, 64, 16}, cuda::Address{0}, to, 0, 0, 0), "out of bounds");
  CHECK(copy(2, 1, 3) == "no error");
  CHECK(download<int>(to, 3) == std::vector{-1, 3, -1});
}

TEST_CASE_FIXTURE(Faults, "a misaligned vector is caught") {
  for (const int once : {0, 1}) {
    CHECK(outcome("copy_vector", {}, allocate(64), allocate(16), 16, once) == "no error");
    check_says(outcome("copy_vector", {}, allocate(64), allocate(16), 8, once), "misaligned");
    check_says(outcome("copy_vector", {}, allocate(28), allocate(16), 16, once), "out of bounds");
  }
}

TEST_CASE_FIXTURE(Faults, "vectors that are passed by value are checked too") {
  const auto values = allocate(64);
  CHECK(outcome("pass_vector", {}, values, 8, 8, 0) == "no error");
  for (const auto& [offset, words] : {std::pair(12, "out of bounds"), {2, "misaligned"}}) {
    check_says(outcome("pass_vector", {}, values, offset, 0, 0), words);
    check_says(outcome("pass_vector", {}, values, 0, offset, 0), words);
    check_says(outcome("pass_vector", {}, values, 0, 0, offset), words);
  }
}

TEST_CASE_FIXTURE(Faults, "a division by zero is caught, each time") {
  check_says(outcome("divide", {}, allocate(4), 0), "division by zero");
  check_says(outcome("divide", {}, allocate(4), 0), "division by zero");
  CHECK(outcome("divide", {}, allocate(4), 2) == "no error");
}

TEST_CASE_FIXTURE(Faults, "fresh memory is poisoned, and constant tables can be read") {
  const auto out = allocate(12);
  launch("look_up", {1, 1, 4}, out, 2);
  CHECK(download<int>(out, 3) == std::vector{7, -1, -1});
}

TEST_CASE_FIXTURE(Faults, "a missing __syncthreads shows, whichever thread writes") {
  for (const auto& [writer, reader] : {std::pair(0, 100), {100, 0}, {0, 1}, {1, 0}}) {
    for (const int fault : {0, 1}) {
      const auto out = allocate(64);
      launch("tell", {16, 128, 4}, out, writer, reader, fault);
      CHECK((download<int>(out, 16) == std::vector(16, 1)) == (fault == 0));
    }
  }
}

TEST_CASE_FIXTURE(Faults, "cp.async lands only when its group is waited for") {
  for (const int fault : {0, 1, 2}) {
    const auto to = allocate(16);
    launch("copy_in_groups", {1, 1, 16}, upload(std::vector(4, 9)), to, fault);
    CHECK(download<int>(to, 4) == std::vector(4, fault == 0 ? 9 : -1));
  }
}

TEST_CASE_FIXTURE(Faults, "faults in a pipeline of TMA and wgmma") {
  const auto ones = upload(std::vector(4096, f16_bits(1)));
  const auto out = allocate(512);
  const auto run = [&](int fault) {
    return outcome("pipeline", {1, 160, 8208}, square(ones), out, fault);
  };
  CHECK(run(0) == "no error");
  CHECK(download<float>(out, 128) == std::vector<float>(128, 64));
  check_says(run(1), "before barrier_init");
  check_says(run(2), "deadlock");
  check_says(run(2), "lacks 0 of 1 arrivals, and 1 bytes");
  check_says(run(3), "more than were announced");
  CHECK(run(4) != "no error");
  check_says(run(5), "out of bounds");
  check_says(run(6), "changed while a wgmma was reading it");
  check_says(run(7), "sums changed before their wgmma_wait");
  CHECK(run(8) == "no error");
  CHECK(std::isnan(download<float>(out, 1)[0]));
  check_says(run(9), "no wgmma_wait");
  check_says(outcome("pipeline", {1, 160, 8208}, square(allocate(8000)), out, 0), "out of bounds");
}

TEST_CASE_FIXTURE(Faults, "faults between the blocks of a pair") {
  CHECK(outcome("signal_partner", {2, 32, 8}, 0) == "no error");
  check_says(outcome("signal_partner", {2, 32, 8}, 1), "before barrier_init");
  check_says(outcome("signal_partner", {2, 32, 8}, 2), "which has ended");
  check_says(outcome("signal_partner", {3, 32, 8}, 0), "whole pairs");
}

TEST_CASE_FIXTURE(Faults, "a deadlock says where the threads stand") {
  CHECK(outcome("stand_apart", {1, 96}, 0) == "no error");
  const std::string report = outcome("stand_apart", {1, 96}, 1);
  check_says(report, "kernel stand_apart, block 0: deadlock");
  check_says(report, "threads 0 to 31: named_barrier_wait on line");
  check_says(report, "threads 32 to 95: __syncthreads on line");
  check_says(outcome("stand_apart", {1, 96}, 2), "__shfl_sync");
}

TEST_CASE_FIXTURE(Faults, "blocks can wait only for those that fit on the card") {
  const unsigned shared = 200'000;
  CHECK(outcome("wait_for_blocks", {3, 32, shared}, upload<int>({0}), 3) == "no error");
  const std::string report = outcome("wait_for_blocks", {4, 32, shared}, upload<int>({0}), 4);
  check_says(report, "deadlock, with 3 blocks resident and 1 not started");
  check_says(report, "threads 0 to 0: an atomic");
}

TEST_CASE_FIXTURE(Faults, "a dependent launch is held to its rules") {
  const auto values = upload(std::vector(2048, 0));
  const auto other = allocate(4);
  const auto run = [&](int fault, bool dependent = true) {
    launch("write_first", {}, values);
    launch("write_first", {1, 32, 0, true}, other);
    return outcome("follow", {2, 64, 8208, dependent}, square(values), values, fault);
  };
  CHECK(run(0) == "no error");
  for (const int fault : {1, 2, 5, 6}) check_says(run(fault), "one may be writing there: reads");
  check_says(run(3), "before wait_for_earlier_kernels: writes");
  check_says(run(4), "block 1: a dependent launch never called wait_for_earlier_kernels");
  for (const int fault : {1, 2, 3, 4, 6}) CHECK(run(fault, false) == "no error");
}

TEST_CASE_FIXTURE(Faults, "launches and copies are refused as the driver refuses them") {
  const auto out = allocate(4);
  check_says(outcome("copy_one", {1, 65, 16}, out, out, 0, 0, 0), "takes 1 to 64");
  check_says(outcome("divide", {0}, out, 1), "0 blocks");
  check_says(outcome("divide", {1, 32, 16}, out, 1), "over its limit of 0");
  check_says(outcome("look_up", {1, 32, 232'449}, out, 1), "over the card's limit");
  check_says(outcome("absent", {}), "no kernel absent");
  check_says(error_of([&] { download<int>(out, 2); }), "not within one allocation");
}

TEST_CASE_FIXTURE(Faults, "one card cannot reach another's memory") {
  setenv("TINYFUSE_SIMULATED_CARDS", "2", 1);
  const DeviceMemory other(Device(find_gpu(1)), 4, "a test");
  unsetenv("TINYFUSE_SIMULATED_CARDS");
  check_says(outcome("copy_one", {4, 64, 16}, other.address(), allocate(4), 0, 0, 0),
             "out of bounds");
  check_says(error_of([&] { download<int>(other.address(), 1); }), "not within one allocation");
}

TEST_CASE_FIXTURE(Faults, "a copy from pinned memory reads it only once it is waited for") {
  const SharedWords pinned(stream().device(), 1);
  const auto to = allocate(4);
  for (const bool waits : {true, false}) {
    pinned.store(0, 1);
    stream().upload(to, pinned.data(), 4);
    if (waits) stream().synchronize();
    pinned.store(0, 2);
    CHECK(download<int32_t>(to, 1)[0] == (waits ? 1 : 2));
  }
}

TEST_CASE_FIXTURE(Faults, "tensor maps are refused as the driver refuses them") {
  const auto base = allocate(8192);
  check_says(error_of([&] { square(base + 8); }), "base");
  check_says(error_of([&] { square(base, 0); }), "extent");
  check_says(error_of([&] { tensor_map(base, {60, 4}, {120}, {64, 4}); }), "stride");
  for (const uint64_t stride : {16, 384, 528})
    check_says(error_of([&] { tensor_map(base, {64, 4, 2}, {128, stride}, {64, 4, 1}); }), "nest");
  check_says(error_of([&] { tensor_map(base, {72, 4}, {128}, {64, 4}); }), "nest");
  check_says(error_of([&] { tensor_map(base, {64, 4}, {128}, {64, 257}); }), "1 to 256");
  check_says(error_of([&] { tensor_map(base, {128, 4}, {256}, {128, 4}); }), "fit in the swizzle");
}

TEST_CASE_FIXTURE(Faults, "source that does not compile gives the compiler's words and line") {
  const KernelCode code = {.name = "broken", .source = "\nint x = undeclared;\n"};
  CHECK_THROWS_WITH(compile_to_cubin(code, Target()), doctest::Contains("kernel.cu:2:"));
}
