// Loads libcuda, and makes the queries that need no context.
#include "runtime/cuda/driver.h"

#include <array>

#include "runtime/cuda/library.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

std::string describe(const Driver& api, cuda::Status status) {
  const char* name = nullptr;
  const char* words = nullptr;
  api.error_name(status, &name);
  api.error_string(status, &words);
  if (name == nullptr || words == nullptr) return fmt::format("CUDA error {}", status);
  return fmt::format("{} ({})", words, name);
}

Driver open_driver() {
  const auto chosen = environment("TINYFUSE_DRIVER");
  const Library library(chosen.value_or("libcuda.so.1"));
  if (!library.is_open()) {
    if (chosen)
      fail("cannot load the CUDA driver that TINYFUSE_DRIVER names: {}", library.failure());
    fail("cannot load the CUDA driver: {}", library.failure());
  }
  Driver api;
  api.path = library.path();
#define TINYFUSE_BIND(member, symbol, ...) library.bind(api.member, #symbol);
  TINYFUSE_DRIVER_FUNCTIONS(TINYFUSE_BIND)
#undef TINYFUSE_BIND
  if (const cuda::Status status = api.init(0); status != cuda::kSuccess) {
    if (status == cuda::kNoDevice) fail("the CUDA driver {} finds no GPU", api.path.string());
    fail("the CUDA driver {} does not start: {}", api.path.string(), describe(api, status));
  }
  api.version(&api.release);
  return api;
}

int attribute(int ordinal, int which) {
  const std::string action = fmt::format("query cuda:{}", ordinal);
  int device = 0;
  int value = 0;
  check_cuda(driver().device_get(&device, ordinal), action);
  check_cuda(driver().device_attribute(&value, which, device), action);
  return value;
}

}  // namespace

std::string Driver::cuda_version() const {
  return fmt::format("{}.{}", release / 1000, release % 1000 / 10);
}

const Driver& driver() {
  // It is never destroyed, since a caller's static objects may hold device memory.
  static const Driver& api = *new Driver(open_driver());
  return api;
}

void check_cuda(cuda::Status status, std::string_view action) {
  if (status != cuda::kSuccess) fail("cannot {}: {}", action, describe(driver(), status));
}

int count_gpus() {
  int count = 0;
  check_cuda(driver().device_count(&count), "count the GPUs");
  return count;
}

Gpu find_gpu(int ordinal) {
  const Driver& api = driver();
  if (const int count = count_gpus(); ordinal < 0 || ordinal >= count) {
    fail("there is no GPU cuda:{}; the CUDA driver finds {}", ordinal, count);
  }
  const std::string action = fmt::format("query cuda:{}", ordinal);
  int device = 0;
  check_cuda(api.device_get(&device, ordinal), action);
  std::array<char, 256> name{};
  check_cuda(api.device_name(name.data(), name.size() - 1, device), action);
  Gpu gpu{ordinal, name.data()};
  gpu.capability =
      10 * attribute(ordinal, cuda::kCapabilityMajor) + attribute(ordinal, cuda::kCapabilityMinor);
  gpu.multiprocessors = attribute(ordinal, cuda::kMultiprocessorCount);
  check_cuda(api.device_memory(&gpu.memory_bytes, device), action);
  return gpu;
}

GpuRates find_rates(const Gpu& gpu) {
  // Memory moves data on both edges of its clock.
  const double transfers = 2 * attribute(gpu.ordinal, cuda::kMemoryClockRate) / 1000.0;
  return {attribute(gpu.ordinal, cuda::kClockRate) / 1000.0,
          transfers * attribute(gpu.ordinal, cuda::kMemoryBusBits) / 8};
}

bool runs_on(const Target& target, const Gpu& gpu) {
  // A cubin runs on later cards of its generation, unless it uses one card's own instructions.
  if (target.arch().ends_with('a') || target.card().is_jetson || card_of(gpu.capability).is_jetson)
    return gpu.capability == target.capability;
  return gpu.capability / 10 == target.capability / 10 && gpu.capability >= target.capability;
}

}  // namespace tinyfuse
