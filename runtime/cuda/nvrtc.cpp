// Searches for libnvrtc, and compiles kernels with it.
#include "runtime/cuda/nvrtc.h"

#include <algorithm>
#include <array>
#include <charconv>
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

// NVRTC asks the loader for its built-ins by file name, which fails outside the loader's path
// unless they are loaded already.
void preload_builtins(const Nvrtc& api) {
  const Library builtins(api.path.parent_path() /
                         fmt::format("libnvrtc-builtins.so.{}.{}", api.major, api.minor));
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
  preload_builtins(api);
  return api;
}

class Compiled {
 public:
  Compiled(const KernelCode& kernel, const Target& target) {
    const std::vector<std::string> flags = nvrtc_flags(target);
    std::vector<const char*> pointers;
    pointers.reserve(flags.size());
    for (const std::string& flag : flags) pointers.push_back(flag.c_str());
    // Line information names this file. A relative name would bring in the working folder.
    const std::string file = "/kernels/" + kernel.name + ".cu";
    check(api_.create(&program_.handle, kernel.source.c_str(), file.c_str(), 0, nullptr, nullptr));
    const int count = static_cast<int>(pointers.size());
    const cuda::Status status = api_.compile(program_.handle, count, pointers.data());
    if (status == cuda::kSuccess) return;
    const std::string message = fmt::format(
        "NVRTC {}.{} ({}) cannot compile the kernel {}: {}\n{}", api_.major, api_.minor,
        api_.path.string(), kernel.name, api_.error_string(status), text(api_.log_size, api_.log));
    if (status == cuda::kCompilationFailed) throw InternalError(message);
    throw Error(message);
  }

  Cubin cubin() const {
    return {bytes(api_.cubin_size, api_.cubin), text(api_.log_size, api_.log)};
  }
  std::string ptx() const { return text(api_.ptx_size, api_.ptx); }

 private:
  using GetSize = cuda::Status (*)(cuda::Handle, size_t*);
  using Get = cuda::Status (*)(cuda::Handle, char*);

  struct Owner {
    cuda::Handle handle = nullptr;
    ~Owner() {
      if (handle != nullptr) destroy(&handle);
    }
    cuda::Status (*destroy)(cuda::Handle*) = nvrtc().destroy;
  };

  void check(cuda::Status status) const {
    if (status != cuda::kSuccess) fail("{}: {}", api_.path.string(), api_.error_string(status));
  }

  std::string bytes(GetSize get_size, Get get) const {
    size_t size = 0;
    check(get_size(program_.handle, &size));
    std::string result(size, '\0');
    if (size > 0) check(get(program_.handle, result.data()));
    return result;
  }

  std::string text(GetSize get_size, Get get) const {
    std::string result = bytes(get_size, get);
    if (result.ends_with('\0')) result.pop_back();
    return result;
  }

  const Nvrtc& api_ = nvrtc();
  Owner program_;
};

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
  return Compiled(kernel, target).cubin();
}

std::string compile_to_ptx(const KernelCode& kernel, const Target& target) {
  return Compiled(kernel, target).ptx();
}

}  // namespace tinyfuse
