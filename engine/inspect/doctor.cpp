// Asks each part of the runtime about itself.
#include <unistd.h>

#include "engine/inspect/inspect.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/kernel_cache.h"
#include "runtime/cuda/nvrtc.h"
#include "support/error.h"
#include "text/hub/hub.h"

namespace tinyfuse {
namespace {

namespace fs = std::filesystem;

std::string line(const std::string& label, const std::function<std::string()>& describe) {
  std::string text;
  try {
    text = describe();
  } catch (const std::runtime_error& error) {
    text = std::string("none: ") + error.what();
  }
  return fmt::format("{:<14}{}\n", label, text);
}

std::string describe_gpu(int ordinal) {
  const Gpu gpu = find_gpu(ordinal);
  return fmt::format("{}, sm_{}, {} multiprocessors, {} MiB", gpu.name, gpu.capability,
                     gpu.multiprocessors, gpu.memory_bytes >> 20);
}

std::string describe_nvrtc() {
  const Nvrtc& api = nvrtc();
  std::string text = fmt::format("{}.{}, {}", api.major, api.minor, api.path.string());
  if (api.capabilities.empty()) return text;
  return fmt::format("{}, for sm_{} to sm_{}", text, api.capabilities.front(),
                     api.capabilities.back());
}

std::string describe_kernel_cache() {
  const std::optional<Path> folder = kernel_cache_folder();
  if (!folder) fail("set TINYFUSE_CACHE to a folder");
  if (!fs::exists(*folder)) return folder->string() + ", not created yet";
  if (!fs::is_directory(*folder)) fail("{} is not a folder", folder->string());
  size_t count = 0;
  size_t bytes = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(*folder)) {
    if (entry.path().extension() != ".cubin") continue;
    ++count;
    bytes += entry.file_size();
  }
  return fmt::format("{}, {} kernels in {} KiB{}", folder->string(), count, bytes >> 10,
                     ::access(folder->c_str(), W_OK) == 0 ? "" : ", read-only");
}

std::string describe_hub_cache() {
  const HubSettings settings = HubSettings::from_environment();
  return settings.cache.string() + (settings.offline ? ", offline" : "");
}

}  // namespace

std::string describe_machine() {
  int gpus = 0;
  std::string text = line("driver", [&] {
    gpus = count_gpus();
    return fmt::format("CUDA {}, {}", driver().cuda_version(), driver().path.string());
  });
  for (int ordinal = 0; ordinal < gpus; ++ordinal) {
    text += line(fmt::format("GPU cuda:{}", ordinal), [&] { return describe_gpu(ordinal); });
  }
  if (gpus == 0) text += line("GPU", [] { return "none: run and generate use the CPU"; });
  text += line("NVRTC", describe_nvrtc);
  text += line("kernel cache", describe_kernel_cache);
  return text + line("hub cache", describe_hub_cache);
}

}  // namespace tinyfuse
