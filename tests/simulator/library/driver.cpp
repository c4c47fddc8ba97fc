// Stands in for libcuda: the device, memory, streams, events and graphs. Work is done as it is
// queued, so the call that launches a faulty kernel fails, and the context stays usable.
#include "driver.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <utility>

#include "device_memory.h"
#include "machine.h"

namespace simulator {

struct Context {};  // one for each card
struct Event {
  std::optional<std::chrono::steady_clock::time_point> time;
};
using Graph = std::vector<Work>;

namespace {

std::mutex lock;
std::array<Context, 8> primary_contexts;
thread_local Context* current_context = nullptr;
thread_local int last_status = kSuccess;
thread_local std::string last_reason;

int count_cards() {
  const char* count = std::getenv("TINYFUSE_SIMULATED_CARDS");
  return std::clamp<int>(count != nullptr ? std::atoi(count) : 1, 1, primary_contexts.size());
}

void check_device(int device) {
  require(device >= 0 && device < count_cards(), kInvalidDevice, "there is no device {}", device);
}

void check_range(const void* address, size_t bytes) {
  require(bytes == 0 || is_allocated(address, bytes), kInvalidValue,
          "{} bytes at {} are not within one allocation", bytes, address);
}

int allocate_into(void** memory, size_t bytes) {
  return context_call([&] {
    require(bytes > 0, kInvalidValue, "cannot allocate 0 bytes");
    *memory = allocate(bytes);
    require(*memory != nullptr, kOutOfMemory, "out of memory");
  });
}

int release(void* memory) {
  return driver_call([&] {
    require(memory == nullptr || deallocate(memory), kInvalidValue, "{} is not allocated", memory);
  });
}

// Queues work that, unlike a dependent launch, starts only when earlier kernels have ended.
int transfer(Stream* stream, const void* on_device, size_t bytes, const Work& work) {
  return context_call([&] {
    check_range(on_device, bytes);
    enqueue(stream, [=] {
      check_range(on_device, bytes);  // a graph may outlive the memory
      settle_writes();
      if (bytes > 0) work();
    });
  });
}

void finish_copies(Stream* stream) {
  if (stream == nullptr) return;
  for (const Work& copy : std::exchange(stream->pending, {})) copy();
}

template <class T>
int give(T* to, T value) {
  *to = value;
  return kSuccess;
}

template <class T>
int destroy(T* object) {
  return driver_call([&] { delete object; });
}

}  // namespace

int driver_call(const Work& body) {
  const std::scoped_lock guard(lock);
  try {
    body();
    return kSuccess;
  } catch (const std::exception& error) {
    const auto* refusal = dynamic_cast<const Refusal*>(&error);
    last_status = refusal != nullptr ? refusal->status : kUnknown;
    last_reason = error.what();
    return last_status;
  }
}

int context_call(const Work& body) {
  return driver_call([&] {
    require(current_context != nullptr, kInvalidContext, "this thread has no current context");
    current_card = static_cast<int>(current_context - primary_contexts.data());
    body();
  });
}

void check_card(int card, const char* what) {
  require(card == current_card, kInvalidHandle, "{} of card {} is used in the context of card {}",
          what, card, current_card);
}

void enqueue(Stream* stream, const Work& work) {
  if (stream != nullptr) check_card(stream->card, "a stream");
  finish_copies(stream);
  if (stream == nullptr || !stream->captured) return work();
  stream->captured->push_back(work);
}

}  // namespace simulator

using namespace simulator;

// A CUdeviceptr is a host address here, and is passed as a pointer is.
extern "C" {

EXPORT int cuInit(unsigned) { return kSuccess; }
EXPORT int cuDriverGetVersion(int* version) { return give(version, 13000); }

EXPORT int cuGetErrorName(int status, const char** name) {
  static const std::map<int, const char*> names = {
      {kSuccess, "CUDA_SUCCESS"},
      {kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},
      {kOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"},
      {kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE"},
      {kInvalidImage, "CUDA_ERROR_INVALID_IMAGE"},
      {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT"},
      {kNoBinaryForGpu, "CUDA_ERROR_NO_BINARY_FOR_GPU"},
      {kInvalidHandle, "CUDA_ERROR_INVALID_HANDLE"},
      {kIllegalState, "CUDA_ERROR_ILLEGAL_STATE"},
      {kNotFound, "CUDA_ERROR_NOT_FOUND"},
      {kLaunchFailed, "CUDA_ERROR_LAUNCH_FAILED"},
      {kCooperativeLaunchTooLarge, "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE"},
      {kNotSupported, "CUDA_ERROR_NOT_SUPPORTED"},
      {kCaptureUnsupported, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"}};
  return give(name, names.contains(status) ? names.at(status) : "CUDA_ERROR_UNKNOWN");
}

EXPORT int cuGetErrorString(int status, const char** text) {
  if (status == kSuccess || status != last_status) return cuGetErrorName(status, text);
  return give(text, last_reason.c_str());
}

EXPORT int cuDeviceGetCount(int* count) { return give(count, count_cards()); }

EXPORT int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return driver_call([&] { check_device(ordinal); });
}

EXPORT int cuDeviceGetName(char* name, int bytes, int device) {
  std::snprintf(name, bytes, "Simulated sm_90 card");
  return driver_call([&] { check_device(device); });
}

EXPORT int cuDeviceGetAttribute(int* value, int attribute, int device) {
  static const std::map<int, int> attributes = {
      {1, 1024},                        // threads in a block
      {5, 0x7fffffff},                  // blocks in a grid
      {8, kDefaultSharedLimit},         // shared memory of a block
      {10, 32},                         // threads in a warp
      {13, 1000000},                    // kHz of the clock
      {16, kMultiprocessors},           // multiprocessors
      {36, 1000000},                    // kHz of the memory's clock
      {37, 256},                        // bits of the memory's bus
      {39, kThreadsPerMultiprocessor},  // threads on one
      {75, 9},                          // major compute capability
      {76, 0},                          // minor
      {81, kSharedPerMultiprocessor},   // shared memory of a multiprocessor
      {97, kHighestSharedLimit}};       // shared memory of a block that asks
  return driver_call([&] {
    check_device(device);
    require(attributes.contains(attribute), kNotSupported, "device attribute {} is not simulated",
            attribute);
    *value = attributes.at(attribute);
  });
}

EXPORT int cuDeviceTotalMem_v2(size_t* bytes, int) { return give(bytes, kMemoryBytes); }

EXPORT int cuDevicePrimaryCtxRetain(Context** context, int device) {
  return driver_call([&] {
    check_device(device);
    *context = &primary_contexts[device];
  });
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int) { return kSuccess; }
EXPORT int cuCtxSetCurrent(Context* context) { return give(&current_context, context); }
EXPORT int cuCtxGetCurrent(Context** context) { return give(context, current_context); }

EXPORT int cuMemGetInfo_v2(size_t* available, size_t* total) {
  *total = kMemoryBytes;
  return context_call([&] { *available = free_bytes(); });
}

EXPORT int cuMemAlloc_v2(void** memory, size_t bytes) { return allocate_into(memory, bytes); }
EXPORT int cuMemFree_v2(void* memory) { return release(memory); }
EXPORT int cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
  return allocate_into(memory, bytes);
}
EXPORT int cuMemFreeHost(void* memory) { return release(memory); }

EXPORT int cuMemHostGetDevicePointer_v2(void** on_device, void* on_host, unsigned) {
  *on_device = on_host;
  return context_call([&] { check_range(on_host, 1); });
}

EXPORT int cuPointerGetAttribute(void** value, int attribute, void* pointer) {
  constexpr int kDevicePointer = 3;
  *value = pointer;
  return context_call([&] {
    require(attribute == kDevicePointer, kNotSupported, "pointer attribute {} is not simulated",
            attribute);
    check_range(pointer, 1);
  });
}

EXPORT int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return transfer(stream, to, bytes, [=] {
    if (stream == nullptr || !is_allocated(from, 1)) return void(std::memcpy(to, from, bytes));
    stream->pending.emplace_back([=] {
      check_range(from, bytes);
      check_range(to, bytes);
      std::memcpy(to, from, bytes);
    });
  });
}

EXPORT int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return transfer(stream, from, bytes, [=] { std::memcpy(to, from, bytes); });
}

EXPORT int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return transfer(stream, to, bytes, [=] {
    check_range(from, bytes);
    std::memcpy(to, from, bytes);
  });
}

EXPORT int cuMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream) {
  return transfer(stream, to, bytes, [=] { std::memset(to, value, bytes); });
}

EXPORT int cuStreamCreate(Stream** stream, unsigned) {
  return context_call([&] { *stream = new Stream{current_card}; });
}

EXPORT int cuStreamDestroy_v2(Stream* stream) { return destroy(stream); }

EXPORT int cuStreamSynchronize(Stream* stream) {
  return driver_call([&] {
    require(stream == nullptr || !stream->captured, kCaptureUnsupported,
            "cannot wait for a stream while it is captured");
    finish_copies(stream);
    settle_writes();
  });
}

EXPORT int cuStreamQuery(Stream* stream) { return cuStreamSynchronize(stream); }

EXPORT int cuEventCreate(Event** event, unsigned) {
  return context_call([&] { *event = new Event; });
}

EXPORT int cuEventDestroy_v2(Event* event) { return destroy(event); }
EXPORT int cuEventSynchronize(Event*) { return kSuccess; }

EXPORT int cuEventRecord(Event* event, Stream* stream) {
  return context_call(
      [&] { enqueue(stream, [=] { event->time = std::chrono::steady_clock::now(); }); });
}

EXPORT int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return driver_call([&] {
    require(start->time && end->time, kInvalidHandle, "an event was never recorded");
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

EXPORT int cuStreamBeginCapture_v2(Stream* stream, int) {
  return driver_call([&] {
    require(stream != nullptr, kCaptureUnsupported, "cannot capture the default stream");
    require(!stream->captured, kIllegalState, "the stream is already captured");
    stream->captured.emplace();
  });
}

EXPORT int cuStreamIsCapturing(Stream* stream, int* status) {
  *status = stream != nullptr && stream->captured ? 1 : 0;
  return 0;
}

EXPORT int cuStreamGetCaptureInfo_v2(Stream* stream, int* status, u64*, Graph** graph, void*,
                                     size_t*) {
  cuStreamIsCapturing(stream, status);
  return give(graph, *status != 0 ? &stream->captured.value() : nullptr);
}

EXPORT int cuUserObjectCreate(std::shared_ptr<void>** object, void* data, void (*destroy)(void*),
                              unsigned, unsigned) {
  return give(object, new std::shared_ptr<void>(data, destroy));
}

// The graph takes the caller's reference, in a piece of work that does nothing.
EXPORT int cuGraphRetainUserObject(Graph* graph, std::shared_ptr<void>* object, unsigned,
                                   unsigned) {
  return driver_call([&] {
    graph->emplace_back([kept = *object] {});
    delete object;
  });
}

EXPORT int cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current = 0;
  std::swap(current, *mode);
  return 0;
}

EXPORT int cuStreamEndCapture(Stream* stream, Graph** graph) {
  return driver_call([&] {
    require(stream != nullptr && stream->captured, kIllegalState, "the stream is not captured");
    *graph = new Graph(std::move(*stream->captured));
    stream->captured.reset();
  });
}

EXPORT int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, u64) {
  return driver_call([&] { *executable = new Graph(*graph); });
}

EXPORT int cuGraphLaunch(Graph* executable, Stream* stream) {
  return context_call([&] {
    enqueue(stream, settle_writes);
    for (const Work& work : *executable) enqueue(stream, work);
  });
}

EXPORT int cuGraphExecDestroy(Graph* executable) { return destroy(executable); }
EXPORT int cuGraphDestroy(Graph* graph) { return destroy(graph); }
}
