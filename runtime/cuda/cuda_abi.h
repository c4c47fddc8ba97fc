// Declares the part of the CUDA driver's and NVRTC's binary interface that tinyfuse calls, so that
// the build needs no toolkit; tests/runtime/abi holds it to NVIDIA's headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tinyfuse::cuda {

using Status = int;
using Address = unsigned long long;  // in device memory
using Handle = void*;                // a context, stream, event, module, function, graph or program

inline constexpr Status kSuccess = 0;
inline constexpr Status kOutOfMemory = 2;
inline constexpr Status kNoDevice = 100;
inline constexpr Status kNotReady = 600;
inline constexpr Status kCooperativeLaunchTooLarge = 720;
inline constexpr Status kCompilationFailed = 6;  // from NVRTC

inline constexpr int kClockRate = 13;  // in kHz, as is the memory's
inline constexpr int kMultiprocessorCount = 16;
inline constexpr int kMemoryClockRate = 36;
inline constexpr int kMemoryBusBits = 37;
inline constexpr int kCapabilityMajor = 75;
inline constexpr int kCapabilityMinor = 76;

inline constexpr int kMaxDynamicSharedBytes = 8;
inline constexpr int kPreferredSharedCarveout = 9;

inline constexpr int kDevicePointer = 3;  // an attribute of a pointer

inline constexpr unsigned kHostAllocDeviceMap = 2;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventUntimed = 2;
inline constexpr unsigned kNoDestructorSync = 1;  // of a user object
inline constexpr unsigned kMoveReference = 1;     // to a user object, into a graph
inline constexpr int kCaptureThreadLocal = 1;
inline constexpr int kCaptureRelaxed = 2;
inline constexpr uintptr_t kStreamPerThread = 2;  // a handle that means another stream in each
inline constexpr int kCooperative = 2;
inline constexpr int kProgrammaticStreamSerialization = 6;

inline constexpr int kTensorMapFloat16 = 6;
inline constexpr int kTensorMapBfloat16 = 9;
inline constexpr int kInterleaveNone = 0;
inline constexpr int kSwizzle128 = 3;
inline constexpr int kL2Promotion128 = 2;
inline constexpr int kL2Promotion256 = 3;
inline constexpr int kFillWithZeros = 0;

struct alignas(128) TensorMap {
  std::array<uint64_t, 16> opaque;
};

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;  // a union; the one member that we set is an int
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// Each entry is X(member, exported symbol, parameters...). All return a Status.
// clang-format off
#define TINYFUSE_DRIVER_FUNCTIONS(X)                                                              \
  X(init, cuInit, unsigned)                                                                       \
  X(version, cuDriverGetVersion, int*)                                                            \
  X(error_name, cuGetErrorName, Status, const char**)                                             \
  X(error_string, cuGetErrorString, Status, const char**)                                         \
  X(device_count, cuDeviceGetCount, int*)                                                         \
  X(device_get, cuDeviceGet, int*, int)                                                           \
  X(device_name, cuDeviceGetName, char*, int, int)                                                \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                       \
  X(device_memory, cuDeviceTotalMem_v2, size_t*, int)                                             \
  X(context_retain, cuDevicePrimaryCtxRetain, Handle*, int)                                       \
  X(context_release, cuDevicePrimaryCtxRelease_v2, int)                                           \
  X(context_set, cuCtxSetCurrent, Handle)                                                         \
  X(context_get, cuCtxGetCurrent, Handle*)                                                        \
  X(memory_info, cuMemGetInfo_v2, size_t*, size_t*)                                               \
  X(memory_allocate, cuMemAlloc_v2, Address*, size_t)                                             \
  X(memory_free, cuMemFree_v2, Address)                                                           \
  X(pointer_attribute, cuPointerGetAttribute, void*, int, Address)                                \
  X(host_allocate, cuMemHostAlloc, void**, size_t, unsigned)                                      \
  X(host_address, cuMemHostGetDevicePointer_v2, Address*, void*, unsigned)                        \
  X(host_free, cuMemFreeHost, void*)                                                              \
  X(upload, cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Handle)                           \
  X(download, cuMemcpyDtoHAsync_v2, void*, Address, size_t, Handle)                               \
  X(copy, cuMemcpyDtoDAsync_v2, Address, Address, size_t, Handle) \
  X(fill, cuMemsetD8Async, Address, unsigned char, size_t, Handle)                                \
  X(stream_create, cuStreamCreate, Handle*, unsigned)                                             \
  X(stream_destroy, cuStreamDestroy_v2, Handle)                                                   \
  X(stream_synchronize, cuStreamSynchronize, Handle)                                              \
  X(stream_query, cuStreamQuery, Handle)                                                          \
  X(event_create, cuEventCreate, Handle*, unsigned)                                               \
  X(event_destroy, cuEventDestroy_v2, Handle)                                                     \
  X(event_record, cuEventRecord, Handle, Handle)                                                  \
  X(event_synchronize, cuEventSynchronize, Handle)                                                \
  X(event_elapsed, cuEventElapsedTime, float*, Handle, Handle)                                    \
  X(module_load, cuModuleLoadData, Handle*, const void*)                                          \
  X(module_unload, cuModuleUnload, Handle)                                                        \
  X(module_function, cuModuleGetFunction, Handle*, Handle, const char*)                           \
  X(function_set, cuFuncSetAttribute, Handle, int, int)                                           \
  X(launch, cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)                        \
  X(encode_tensor_map, cuTensorMapEncodeTiled, TensorMap*, int, uint32_t, void*, const uint64_t*, \
    const uint64_t*, const uint32_t*, const uint32_t*, int, int, int, int)                        \
  X(capture_begin, cuStreamBeginCapture_v2, Handle, int)                                          \
  X(capture_end, cuStreamEndCapture, Handle, Handle*)                                             \
  X(capture_status, cuStreamIsCapturing, Handle, int*)                                            \
  X(capture_info, cuStreamGetCaptureInfo_v2, Handle, int*, uint64_t*, Handle*, const Handle**,    \
    size_t*)                                                                                      \
  X(user_object_create, cuUserObjectCreate, Handle*, void*, void (*)(void*), unsigned, unsigned)  \
  X(graph_retain, cuGraphRetainUserObject, Handle, Handle, unsigned, unsigned)                    \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                               \
  X(graph_instantiate, cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long)          \
  X(graph_launch, cuGraphLaunch, Handle, Handle)                                                  \
  X(graph_exec_destroy, cuGraphExecDestroy, Handle)                                               \
  X(graph_destroy, cuGraphDestroy, Handle)

#define TINYFUSE_NVRTC_FUNCTIONS(X)                                                               \
  X(version, nvrtcVersion, int*, int*)                                                            \
  X(create, nvrtcCreateProgram, Handle*, const char*, const char*, int, const char* const*,       \
    const char* const*)                                                                           \
  X(compile, nvrtcCompileProgram, Handle, int, const char* const*)                                \
  X(destroy, nvrtcDestroyProgram, Handle*)                                                        \
  X(log_size, nvrtcGetProgramLogSize, Handle, size_t*)                                            \
  X(log, nvrtcGetProgramLog, Handle, char*)                                                       \
  X(cubin_size, nvrtcGetCUBINSize, Handle, size_t*)                                               \
  X(cubin, nvrtcGetCUBIN, Handle, char*)                                                          \
  X(ptx_size, nvrtcGetPTXSize, Handle, size_t*)                                                   \
  X(ptx, nvrtcGetPTX, Handle, char*)                                                              \
  X(arch_count, nvrtcGetNumSupportedArchs, int*)                                                  \
  X(archs, nvrtcGetSupportedArchs, int*)
// clang-format on

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a declarator
#define TINYFUSE_DECLARE(member, symbol, ...) Status (*member)(__VA_ARGS__) = nullptr;

struct DriverFunctions {
  TINYFUSE_DRIVER_FUNCTIONS(TINYFUSE_DECLARE)
};

struct NvrtcFunctions {
  TINYFUSE_NVRTC_FUNCTIONS(TINYFUSE_DECLARE)
  const char* (*error_string)(Status) = nullptr;  // nvrtcGetErrorString
};

#undef TINYFUSE_DECLARE

}  // namespace tinyfuse::cuda
