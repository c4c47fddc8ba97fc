// Reads and writes the kernel cache. An entry is one file, named by the hash of its inputs, that
// holds its bytes and then their hash. Entries appear by rename, so processes may race to write.
#include "runtime/cuda/kernel_cache.h"

#include "runtime/cuda/nvrtc.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/parallel.h"

namespace tinyfuse {
namespace {

constexpr size_t kHashLength = 32;

std::string describe_compiler(const Target& target) {
  const Nvrtc& api = nvrtc();
  // NVRTC does not report its patch level, so the size of the file tells builds of a version apart.
  std::error_code ignored;
  std::string text = fmt::format("NVRTC {}.{} of {} bytes", api.major, api.minor,
                                 std::filesystem::file_size(api.path, ignored));
  for (const std::string& flag : nvrtc_flags(target)) text += " " + flag;
  return text + "\n";
}

std::optional<Path> entry_for(const Target& target, const std::string& key, std::string_view kind) {
  const std::optional<Path> folder = kernel_cache_folder();
  if (!folder) return std::nullopt;
  return *folder / fmt::format("{}.{}", hash_hex(describe_compiler(target) + key), kind);
}

Cubin compile_into_cache(const KernelCode& kernel, const Target& target) {
  Cubin cubin = compile_to_cubin(kernel, target);
  write_cached(target, kernel.source, "cubin", cubin.bytes);
  return cubin;
}

}  // namespace

std::optional<Path> kernel_cache_folder() {
  if (const auto folder = environment("TINYFUSE_CACHE")) return Path(*folder);
  if (const auto caches = environment("XDG_CACHE_HOME")) return Path(*caches) / "tinyfuse";
  if (const auto home = environment("HOME")) return Path(*home) / ".cache" / "tinyfuse";
  return std::nullopt;
}

std::optional<std::string> read_cached(const Target& target, const std::string& key,
                                       std::string_view kind) {
  const std::optional<Path> path = entry_for(target, key, kind);
  if (!path) return std::nullopt;
  try {
    const std::string entry = read_file(*path);
    if (entry.size() <= kHashLength) return std::nullopt;
    std::string bytes = entry.substr(0, entry.size() - kHashLength);
    if (entry.ends_with(hash_hex(bytes))) return bytes;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void write_cached(const Target& target, const std::string& key, std::string_view kind,
                  const std::string& bytes) {
  const std::optional<Path> path = entry_for(target, key, kind);
  if (!path) return;
  std::error_code ignored;
  std::filesystem::create_directories(path->parent_path(), ignored);
  try {
    write_file(*path, bytes + hash_hex(bytes));
  } catch (const Error&) {
    // A read-only or full disk: the work is done again next time.
  }
}

std::vector<std::string> build_cubins(const Plan& plan, const std::vector<int>& kernels) {
  std::vector<std::string> cubins(kernels.size());
  parallel_for(kernels.size(), [&](size_t i) {
    const KernelCode& kernel = plan.kernels[kernels[i]];
    std::optional<std::string> cached = read_cached(plan.target, kernel.source, "cubin");
    cubins[i] = cached ? std::move(*cached) : compile_into_cache(kernel, plan.target).bytes;
  });
  return cubins;
}

std::vector<std::optional<KernelUsage>> find_usage(const Plan& plan,
                                                   const std::vector<int>& kernels) {
  std::vector<std::optional<KernelUsage>> usage(kernels.size());
  parallel_for(kernels.size(), [&](size_t i) {
    const KernelCode& kernel = plan.kernels[kernels[i]];
    std::optional<std::string> log = read_cached(plan.target, kernel.source, "log");
    if (!log) {
      log = compile_into_cache(kernel, plan.target).log + "\n";
      write_cached(plan.target, kernel.source, "log", *log);
    }
    usage[i] = usage_in(*log);
  });
  return usage;
}

}  // namespace tinyfuse
