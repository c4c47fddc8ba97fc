// Searches for libnvrtc, and compiles kernels with it.
#include "runtime/cuda/nvrtc.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>
#include <utility>

#include "runtime/cuda/library.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

namespace fs = std::filesystem;

// The empty path stands for the loader's own search.
std::vector<Path>& first_folders() {
  static std::vector<Path> folders = {Path()};
  return folders;
}

std::vector<Path> search_folders() {
  std::vector<Path> folders = first_folders();
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto root = environment(variable)) {
      folders.push_back(Path(*root) / "lib64");
      folders.push_back(Path(*root) / "lib");
    }
  }
  folders.emplace_back("/usr/local/cuda/lib64");
  std::error_code error;
  const Path beside = fs::read_symlink("/proc/self/exe", error).parent_path();
  if (!error) {
    folders.push_back(beside / "nvrtc");
    folders.push_back(beside.parent_path() / "nvrtc");
  }
  return folders;
}

// A driver loads only cubins of its own major version or an older one. Asking does not start it.
bool has_older_driver() {
  const Library library(environment("TINYFUSE_DRIVER").value_or("libcuda.so.1"));
  if (!library.is_open()) return false;
  cuda::Status (*ask)(int*) = nullptr;
  library.bind(ask, "cuDriverGetVersion");
  int version = 0;
  return ask(&version) == cuda::kSuccess && version < 13000;
}

Library find_library() {
  if (const auto chosen = environment("TINYFUSE_NVRTC")) {
    Library library(*chosen);
    if (library.is_open()) return library;
    fail("cannot load the NVRTC that TINYFUSE_NVRTC names: {}", library.failure());
  }
  const std::vector<Path> folders = search_folders();
  std::array names = {"libnvrtc.so.13", "libnvrtc.so.12"};
  if (has_older_driver()) std::swap(names[0], names[1]);
  for (const char* name : names) {
    for (const Path& folder : folders) {
      Library library(folder / name);
      if (library.is_open()) return library;
    }
  }
  std::string places = "the loader's path";
  for (const Path& folder : folders) {
    if (!folder.empty()) places += ", " + folder.string();
  }
  fail(
      "cannot find NVRTC: there is no libnvrtc.so.13 or libnvrtc.so.12 in {}. Install CUDA 12 or "
      "13, or set TINYFUSE_NVRTC to the library.",
      places);
}

Nvrtc open_nvrtc() {
  const Library library = find_library();
  Nvrtc api;
  api.path = library.path();
#define TINYFUSE_BIND(member, symbol, ...) library.bind(api.member, #symbol);
  TINYFUSE_NVRTC_FUNCTIONS(TINYFUSE_BIND)
#undef TINYFUSE_BIND
  library.bind(api.error_string, "nvrtcGetErrorString");
  api.version(&api.major, &api.minor);
  int count = 0;
  api.arch_count(&count);
  api.capabilities.resize(count);
  api.archs(api.capabilities.data());
  // NVRTC asks the loader for its built-ins by file name, which fails outside the loader's path
  // unless they are loaded already.
  const Library builtins(api.path.parent_path() /
                         fmt::format("libnvrtc-builtins.so.{}.{}", api.major, api.minor));
  return api;
}

using GetSize = cuda::Status (*)(cuda::Handle, size_t*);
using GetBytes = cuda::Status (*)(cuda::Handle, char*);

void check_nvrtc(cuda::Status status) {
  if (status != cuda::kSuccess) fail("{}: {}", nvrtc().path.string(), nvrtc().error_string(status));
}

std::string output_of(cuda::Handle program, GetSize get_size, GetBytes get) {
  size_t size = 0;
  check_nvrtc(get_size(program, &size));
  std::string bytes(size, '\0');
  if (size > 0) check_nvrtc(get(program, bytes.data()));
  return bytes;
}

std::string without_nul(std::string text) {
  if (text.ends_with('\0')) text.pop_back();
  return text;
}

// Gives the log, with the output that these two functions read.
Cubin run_nvrtc(const KernelCode& kernel, const Target& target, GetSize get_size, GetBytes get) {
  const Nvrtc& api = nvrtc();
  const std::vector<std::string> flags = nvrtc_flags(target);
  std::vector<const char*> pointers;
  for (const std::string& flag : flags) pointers.push_back(flag.c_str());
  // Line information names this file. A relative name would bring in the working folder.
  const std::string file = "/kernels/" + kernel.name + ".cu";
  cuda::Handle program = nullptr;
  check_nvrtc(api.create(&program, kernel.source.c_str(), file.c_str(), 0, nullptr, nullptr));
  const std::unique_ptr<cuda::Handle, decltype(api.destroy)> owner(&program, api.destroy);
  const cuda::Status status = api.compile(program, static_cast<int>(flags.size()), pointers.data());
  const std::string log = without_nul(output_of(program, api.log_size, api.log));
  if (status == cuda::kSuccess) return {output_of(program, get_size, get), log};
  const std::string message =
      fmt::format("NVRTC {}.{} ({}) cannot compile the kernel {}: {}\n{}", api.major, api.minor,
                  api.path.string(), kernel.name, api.error_string(status), log);
  if (status == cuda::kCompilationFailed) throw InternalError(message);
  throw Error(message);
}

}  // namespace

void add_nvrtc_folder(const Path& folder) {
  first_folders().insert(first_folders().end() - 1, folder);
}

const Nvrtc& nvrtc() {
  // It is never destroyed, since a caller's static objects may be compiling as the process ends.
  static const Nvrtc& api = *new Nvrtc(open_nvrtc());
  return api;
}

std::vector<std::string> nvrtc_flags(const Target& target) {
  const Nvrtc& api = nvrtc();
  if (std::count(api.capabilities.begin(), api.capabilities.end(), target.capability) == 0) {
    fail("NVRTC {}.{} ({}) does not know {}. Set TINYFUSE_NVRTC to a libnvrtc that does.",
         api.major, api.minor, api.path.string(), target.arch());
  }
  std::vector<std::string> flags = {"-arch=" + target.arch(), "-std=c++20", "-default-device",
                                    "-lineinfo", "--ptxas-options=-v"};
  const std::pair version(api.major, api.minor);
  if (version >= std::pair(12, 4)) flags.emplace_back("--minimal");
  // NVRTC's own cache would only repeat ours, and starts the driver to do so.
  if (version >= std::pair(12, 9)) flags.emplace_back("--no-cache");
  return flags;
}

std::optional<KernelUsage> usage_in(const std::string& log) {
  // The lines are "Used 168 registers, ..." and, for the kernel and each function that it calls,
  // "0 bytes stack frame, 0 bytes spill stores, ...".
  const auto sum_after = [&](std::string_view words) {
    int sum = 0;
    for (size_t at = log.find(words); at != std::string::npos; at = log.find(words, at + 1)) {
      int number = 0;
      std::from_chars(log.data() + at + words.size(), log.data() + log.size(), number);
      sum += number;
    }
    return sum;
  };
  const KernelUsage usage{sum_after(": Used "), sum_after(" bytes stack frame, ")};
  return usage.registers > 0 ? std::optional(usage) : std::nullopt;
}

Cubin compile_to_cubin(const KernelCode& kernel, const Target& target) {
  return run_nvrtc(kernel, target, nvrtc().cubin_size, nvrtc().cubin);
}

std::string compile_to_ptx(const KernelCode& kernel, const Target& target) {
  return without_nul(run_nvrtc(kernel, target, nvrtc().ptx_size, nvrtc().ptx).bytes);
}

}  // namespace tinyfuse
