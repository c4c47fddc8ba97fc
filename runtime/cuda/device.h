// Wraps the driver's objects in RAII owners. Each keeps its context alive, and works on any thread.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ir/plan/plan.h"
#include "runtime/cuda/driver.h"
#include "support/error.h"

namespace tinyfuse {

// A GPU's primary context, which other CUDA code in the process shares. Copies share it too.
class Device {
 public:
  explicit Device(const Gpu& gpu);

  const Gpu& gpu() const { return gpu_; }
  const Driver& enter() const;  // makes the context this thread's, ready for driver calls
  size_t free_bytes() const;
  bool can_reach(cuda::Address address) const;  // from a kernel

  // Calls `destroy` on the handle, in this context, when the last copy of the result goes.
  std::shared_ptr<void> own(cuda::Handle handle, cuda::Status (*destroy)(cuda::Handle)) const;

 private:
  Gpu gpu_;
  std::shared_ptr<void> context_;
};

// Restores the thread's CUDA context after a call from other code, which may use another GPU.
class CallersContext {
 public:
  CallersContext() { driver().context_get(&context_); }
  CallersContext(const CallersContext&) = delete;
  CallersContext& operator=(const CallersContext&) = delete;
  ~CallersContext() { driver().context_set(context_); }

 private:
  cuda::Handle context_ = nullptr;
};

// Lets this thread allocate, load and free while a stream is being captured, by this thread or by
// another. Otherwise the driver refuses the call, and the capture is lost.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().exchange_capture_mode(&mode_); }

 private:
  int mode_ = cuda::kCaptureRelaxed;
};

// `purpose` completes "N MB are needed for", and `way_out` is a sentence.
struct OutOfMemory : Error {
  OutOfMemory(const Device& device, size_t bytes, std::string_view purpose,
              std::string_view way_out);
};

inline std::string ask_for_less() {
  return phrase("Lower [[cache_memory]], the batch or the size of the input.");
}

// Uninitialised device memory. Even an allocation of zero bytes has an address.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  // `purpose` and `way_out` go into the message of an OutOfMemory.
  DeviceMemory(const Device& device, size_t bytes, std::string_view purpose,
               std::string_view way_out = ask_for_less());

  cuda::Address address() const { return reinterpret_cast<cuda::Address>(memory_.get()); }
  size_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<void> memory_;
  size_t bytes_ = 0;
};

// 32-bit words of mapped host memory, which kernels write while the host polls them.
class SharedWords {
 public:
  SharedWords(const Device& device, size_t count);

  cuda::Address address() const { return address_; }
  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }  // which is pinned
  int32_t load(size_t index) const { return at<int32_t>(index); }
  void store(size_t index, int32_t value) const { at<int32_t>(index) = value; }
  // The words at 2 * index and after it, at once.
  int64_t load_pair(size_t index) const { return at<int64_t>(index); }
  void store_pair(size_t index, int64_t value) const { at<int64_t>(index) = value; }

 private:
  template <class Word>
  std::atomic_ref<Word> at(size_t index) const {
    return std::atomic_ref(static_cast<Word*>(memory_.get())[index]);
  }

  std::shared_ptr<void> memory_;
  cuda::Address address_ = 0;
};

// A cubin that is loaded. Its functions can be launched for as long as it lasts.
class Module {
 public:
  Module(const Device& device, const std::string& name, const std::string& cubin);

  cuda::Handle function(const KernelCode& kernel) const;

 private:
  Device device_;
  std::shared_ptr<void> module_;
};

// Launches that were recorded once, to be replayed as one.
struct CudaGraph {
  std::shared_ptr<void> executable;
};

class Stream;

// A CUDA event: a point in a stream's work that the host can wait for.
class Event {
 public:
  explicit Event(const Device& device, bool is_timed = false);

  void record(const Stream& stream) const;
  void synchronize() const;  // throws an Error if the work before it has failed
  double microseconds_since(const Event& earlier) const;

 private:
  Device device_;
  std::shared_ptr<void> event_;
};

// A CUDA stream. Host memory that is given to a copy must last until the next `synchronize`.
class Stream {
 public:
  explicit Stream(const Device& device);
  Stream(Device device, cuda::Handle callers);  // which stays the caller's; null is the default one

  const Device& device() const { return device_; }
  cuda::Handle handle() const { return stream_.get(); }

  void upload(cuda::Address to, const void* from, size_t bytes) const;
  void download(void* to, cuda::Address from, size_t bytes) const;
  void copy(cuda::Address to, cuda::Address from, size_t bytes) const;
  void zero(cuda::Address address, size_t bytes) const;
  void replay(const CudaGraph& graph) const;

  // These two throw an Error if queued work has failed.
  void synchronize() const;
  bool is_idle() const;
  bool is_captured() const;  // whether its work is being recorded, and not run

  // Records what `enqueue` launches on this stream, and runs none of it.
  CudaGraph capture(const std::function<void()>& enqueue) const;
  // Runs what `enqueue` launches, and gives the GPU's time for it in microseconds.
  double time(const std::function<void()>& enqueue) const;
  // The same for enqueue(0) up to enqueue(count - 1), with no wait between them.
  std::vector<double> time_each(size_t count, const std::function<void(size_t)>& enqueue) const;

 private:
  Device device_;
  std::shared_ptr<void> stream_;
};

}  // namespace tinyfuse
