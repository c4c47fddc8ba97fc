// Creates and destroys the CUDA driver's objects.
#include "runtime/cuda/device.h"

#include <algorithm>

#include "support/error.h"

namespace tinyfuse {
namespace {

constexpr size_t kMegabyte = 1000000;

size_t megabytes(size_t bytes) { return bytes / kMegabyte + (bytes % kMegabyte != 0 ? 1 : 0); }

cuda::Status free_memory(cuda::Handle memory) {
  return driver().memory_free(reinterpret_cast<cuda::Address>(memory));
}

}  // namespace

Device::Device(const Gpu& gpu) : gpu_(gpu) {
  const std::string action = fmt::format("open cuda:{} ({})", gpu.ordinal, gpu.name);
  int device = 0;
  cuda::Handle context = nullptr;
  check_cuda(driver().device_get(&device, gpu.ordinal), action);
  check_cuda(driver().context_retain(&context, device), action);
  context_ = {context, [device](cuda::Handle) { driver().context_release(device); }};
}

const Driver& Device::enter() const {
  const Driver& api = driver();
  cuda::Handle current = nullptr;
  api.context_get(&current);
  if (current != context_.get()) check_cuda(api.context_set(context_.get()), "enter the context");
  return api;
}

size_t Device::free_bytes() const {
  size_t free = 0;
  size_t total = 0;
  check_cuda(enter().memory_info(&free, &total), "query the GPU's memory");
  return free;
}

bool Device::can_reach(cuda::Address address) const {
  cuda::Address mapped = 0;
  return enter().pointer_attribute(&mapped, cuda::kDevicePointer, address) == cuda::kSuccess &&
         mapped == address;
}

std::shared_ptr<void> Device::own(cuda::Handle handle,
                                  cuda::Status (*destroy)(cuda::Handle)) const {
  return {handle, [context = context_, destroy](cuda::Handle owned) {
            const CallersContext callers;
            const RelaxedCapture relaxed;  // a garbage collector frees things at any moment
            driver().context_set(context.get());
            destroy(owned);
          }};
}

OutOfMemory::OutOfMemory(const Device& device, size_t bytes, std::string_view purpose,
                         std::string_view way_out)
    : Error(fmt::format(
          "cuda:{} is out of memory: {} MB are needed for {}, and {} of its {} MB are free. {}",
          device.gpu().ordinal, megabytes(bytes), purpose, device.free_bytes() / kMegabyte,
          device.gpu().memory_bytes / kMegabyte, way_out)) {}

DeviceMemory::DeviceMemory(const Device& device, size_t bytes, std::string_view purpose,
                           std::string_view way_out)
    : bytes_(bytes) {
  cuda::Address address = 0;
  const cuda::Status status = device.enter().memory_allocate(&address, std::max<size_t>(bytes, 1));
  if (status == cuda::kOutOfMemory) throw OutOfMemory(device, bytes, purpose, way_out);
  check_cuda(status, fmt::format("allocate {}", purpose));
  memory_ = device.own(reinterpret_cast<cuda::Handle>(address), free_memory);
}

SharedWords::SharedWords(const Device& device, size_t count) {
  const Driver& api = device.enter();
  void* memory = nullptr;
  check_cuda(api.host_allocate(&memory, count * sizeof(int32_t), cuda::kHostAllocDeviceMap),
             "allocate page-locked memory");
  memory_ = device.own(memory, api.host_free);
  check_cuda(api.host_address(&address_, memory, 0), "map host memory");
  std::fill_n(static_cast<int32_t*>(memory), count, 0);
}

Module::Module(const Device& device, const std::string& name, const std::string& cubin)
    : device_(device) {
  const Driver& api = device.enter();
  cuda::Handle module = nullptr;
  const cuda::Status status = api.module_load(&module, cubin.data());
  if (status == cuda::kOutOfMemory)
    throw OutOfMemory(device, cubin.size(), "the kernel " + name, ask_for_less());
  try {
    check_cuda(status, fmt::format("load the kernel {} on {}, whose driver is for CUDA {}", name,
                                   device.gpu().name, api.cuda_version()));
  } catch (const Error& error) {
    fail(
        "{}. If it was compiled by a later major version of NVRTC, update the driver, or compile "
        "with TINYFUSE_NVRTC set to an NVRTC of the driver's version.",
        error.what());
  }
  module_ = device.own(module, api.module_unload);
}

cuda::Handle Module::function(const KernelCode& kernel) const {
  const Driver& api = device_.enter();
  const std::string action = "load the kernel " + kernel.name;
  cuda::Handle function = nullptr;
  check_cuda(api.module_function(&function, module_.get(), kernel.name.c_str()), action);
  check_cuda(api.function_set(function, cuda::kMaxDynamicSharedBytes, kernel.shared_bytes), action);
  // Two kernels can share a multiprocessor only if they split its L1 and shared memory alike.
  if (!kernel.prefers_l1)
    check_cuda(api.function_set(function, cuda::kPreferredSharedCarveout, 100), action);
  return function;
}

Event::Event(const Device& device, bool is_timed) : device_(device) {
  const Driver& api = device.enter();
  cuda::Handle event = nullptr;
  check_cuda(api.event_create(&event, is_timed ? 0 : cuda::kEventUntimed), "create an event");
  event_ = device.own(event, api.event_destroy);
}

void Event::record(const Stream& stream) const {
  check_cuda(device_.enter().event_record(event_.get(), stream.handle()), "record an event");
}

void Event::synchronize() const {
  check_cuda(device_.enter().event_synchronize(event_.get()), "finish the GPU's work");
}

double Event::microseconds_since(const Event& earlier) const {
  float milliseconds = 0;
  check_cuda(device_.enter().event_elapsed(&milliseconds, earlier.event_.get(), event_.get()),
             "read a timer");
  return 1000.0 * milliseconds;
}

Stream::Stream(const Device& device) : device_(device) {
  const Driver& api = device.enter();
  cuda::Handle stream = nullptr;
  check_cuda(api.stream_create(&stream, cuda::kStreamNonBlocking), "create a stream");
  stream_ = device.own(stream, api.stream_destroy);
}

Stream::Stream(Device device, cuda::Handle callers)
    : device_(std::move(device)), stream_(callers, [](cuda::Handle) {}) {}

void Stream::upload(cuda::Address to, const void* from, size_t bytes) const {
  if (bytes > 0) check_cuda(device_.enter().upload(to, from, bytes, handle()), "copy to the GPU");
}

void Stream::download(void* to, cuda::Address from, size_t bytes) const {
  if (bytes > 0)
    check_cuda(device_.enter().download(to, from, bytes, handle()), "copy from the GPU");
}

void Stream::copy(cuda::Address to, cuda::Address from, size_t bytes) const {
  if (bytes > 0) check_cuda(device_.enter().copy(to, from, bytes, handle()), "copy on the GPU");
}

void Stream::zero(cuda::Address address, size_t bytes) const {
  if (bytes > 0) check_cuda(device_.enter().fill(address, 0, bytes, handle()), "clear GPU memory");
}

void Stream::replay(const CudaGraph& graph) const {
  check_cuda(device_.enter().graph_launch(graph.executable.get(), handle()), "launch a CUDA graph");
}

void Stream::synchronize() const {
  check_cuda(device_.enter().stream_synchronize(handle()), "finish the GPU's work");
}

bool Stream::is_idle() const {
  const cuda::Status status = device_.enter().stream_query(handle());
  if (status == cuda::kNotReady) return false;
  check_cuda(status, "finish the GPU's work");
  return true;
}

bool Stream::is_captured() const {
  int status = 0;
  check_cuda(device_.enter().capture_status(handle(), &status), "query a stream");
  return status != 0;
}

CudaGraph Stream::capture(const std::function<void()>& enqueue) const {
  const Driver& api = device_.enter();
  check_cuda(api.capture_begin(handle(), cuda::kCaptureThreadLocal), "capture a CUDA graph");
  cuda::Handle graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    // A stream that is left capturing would swallow all later work.
    if (api.capture_end(handle(), &graph) == cuda::kSuccess) api.graph_destroy(graph);
    throw;
  }
  check_cuda(api.capture_end(handle(), &graph), "capture a CUDA graph");
  const std::shared_ptr<void> recorded = device_.own(graph, api.graph_destroy);
  cuda::Handle executable = nullptr;
  check_cuda(api.graph_instantiate(&executable, graph, 0), "instantiate a CUDA graph");
  return {device_.own(executable, api.graph_exec_destroy)};
}

double Stream::time(const std::function<void()>& enqueue) const {
  return time_each(1, [&](size_t) { enqueue(); })[0];
}

std::vector<double> Stream::time_each(size_t count,
                                      const std::function<void(size_t)>& enqueue) const {
  std::vector<Event> events;
  for (size_t i = 0; i <= count; ++i) events.emplace_back(device_, true);
  for (size_t i = 0; i <= count; ++i) {
    events[i].record(*this);
    if (i < count) enqueue(i);
  }
  events.back().synchronize();
  std::vector<double> times(count);
  for (size_t i = 0; i < count; ++i) times[i] = events[i + 1].microseconds_since(events[i]);
  return times;
}

}  // namespace tinyfuse
