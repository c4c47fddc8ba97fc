// Runs hand-written kernels over the PTX wrappers, with no plan. The program embeds the wrappers as
// ptx_files and its own .cu files as kernel_files.
#pragma once

#include <map>
#include <sstream>
#include <vector>

#include "runtime/cuda/device.h"
#include "runtime/cuda/kernel_cache.h"
#include "support/embedded.h"
#include "tests/device_testing.h"

namespace tinyfuse {
std::span<const EmbeddedFile> ptx_files();
std::span<const EmbeddedFile> kernel_files();
}  // namespace tinyfuse

namespace tinyfuse::testing {

// A .cu file behind all of the wrappers.
inline KernelCode code_of(std::string_view file) {
  std::string text;
  for (const EmbeddedFile& header : ptx_files()) text += header.text;
  for (const EmbeddedFile& kernels : kernel_files()) {
    if (kernels.name == file) text += kernels.text;
  }
  KernelCode code = {.name = Path(file).stem()};
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line != "#pragma once" && !line.starts_with("#include")) code.source += line + "\n";
  }
  return code;
}

struct Grid {
  unsigned blocks = 1;
  unsigned threads = 32;
  unsigned shared_bytes = 0;
  bool dependent = false;
};

class Rig {
 public:
  explicit Rig(const std::string& file) : device_(sm_90_gpu()), stream_(device_) {
    Plan plan;
    plan.kernels = {code_of(file)};
    cubin_ = build_cubins(plan, {0})[0];
  }

  const Stream& stream() const { return stream_; }

  // Memory lasts as long as the rig.
  cuda::Address allocate(size_t bytes) {
    return memory_.emplace_back(device_, bytes, "a test").address();
  }

  template <class T>
  cuda::Address upload(const std::vector<T>& values) {
    const cuda::Address address = allocate(values.size() * sizeof(T));
    stream_.upload(address, values.data(), values.size() * sizeof(T));
    stream_.synchronize();
    return address;
  }

  template <class T>
  std::vector<T> download(cuda::Address address, size_t count) {
    std::vector<T> values(count);
    stream_.download(values.data(), address, count * sizeof(T));
    stream_.synchronize();
    return values;
  }

  // Over 16-bit values, with the 128-byte swizzle.
  cuda::TensorMap tensor_map(cuda::Address base, const std::vector<uint64_t>& extents,
                             const std::vector<uint64_t>& byte_strides,
                             const std::vector<uint32_t>& box) {
    cuda::TensorMap map = {};
    const std::vector<uint32_t> steps(box.size(), 1);
    void* pointer = reinterpret_cast<void*>(base);
    check_cuda(device_.enter().encode_tensor_map(
                   &map, cuda::kTensorMapFloat16, box.size(), pointer, extents.data(),
                   byte_strides.data(), box.data(), steps.data(), cuda::kInterleaveNone,
                   cuda::kSwizzle128, cuda::kL2Promotion256, cuda::kFillWithZeros),
               "encode a tensor map");
    return map;
  }

  template <class... Arguments>
  void launch(const std::string& name, const Grid& grid, const Arguments&... arguments) {
    const KernelCode code = {.name = name, .shared_bytes = static_cast<int>(grid.shared_bytes)};
    cuda::Handle& function = functions_[name];
    if (function == nullptr) function = modules_.emplace_back(device_, name, cubin_).function(code);
    cuda::LaunchAttribute attribute = {cuda::kProgrammaticStreamSerialization, {1}};
    const cuda::LaunchConfig config = {{grid.blocks, 1, 1}, {grid.threads, 1, 1},
                                       grid.shared_bytes,   stream_.handle(),
                                       &attribute,          grid.dependent ? 1u : 0u};
    std::vector<void*> pointers = {const_cast<Arguments*>(&arguments)...};
    check_cuda(device_.enter().launch(&config, function, pointers.data(), nullptr),
               "launch " + name);
  }

 private:
  static Gpu sm_90_gpu() {
    Gpu gpu = require_gpu();
    if (gpu.capability != 90) skip_program("these kernels need sm_90, and the GPU is " + gpu.name);
    return gpu;
  }

  Device device_;
  Stream stream_;
  std::string cubin_;
  std::vector<Module> modules_;
  std::map<std::string, cuda::Handle> functions_;  // with the shared memory of their first launch
  std::vector<DeviceMemory> memory_;
};

}  // namespace tinyfuse::testing
