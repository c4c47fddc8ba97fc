// Holds runtime/cuda/cuda_abi.h to NVIDIA's headers, where they are installed.
#include <string_view>
#include <type_traits>

#include "runtime/cuda/cuda_abi.h"
#include "tests/testing.h"

#if __has_include(<cuda.h>) && __has_include(<nvrtc.h>)
#include <cuda.h>
#include <nvrtc.h>
#endif

#if defined(CUDA_VERSION) && CUDA_VERSION >= 12000

// CUDA 13 still exports it but no longer declares it, and CUDA 12.0 lacks its successor.
// NOLINTNEXTLINE(readability-identifier-naming,readability-redundant-declaration)
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*,
                                              CUgraph*, const CUgraphNode**, size_t*);

namespace tinyfuse::cuda {
namespace {

static_assert(kSuccess == CUDA_SUCCESS && kSuccess == NVRTC_SUCCESS);
static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kNoDevice == CUDA_ERROR_NO_DEVICE);
static_assert(kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kCompilationFailed == NVRTC_ERROR_COMPILATION);
static_assert(kMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kClockRate == CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
static_assert(kMemoryClockRate == CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
static_assert(kMemoryBusBits == CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
static_assert(kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kMaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kPreferredSharedCarveout == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
static_assert(kDevicePointer == CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
static_assert(kHostAllocDeviceMap == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(kEventUntimed == CU_EVENT_DISABLE_TIMING);
static_assert(kNoDestructorSync == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
static_assert(kMoveReference == CU_GRAPH_USER_OBJECT_MOVE);
static_assert(kCaptureThreadLocal == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
static_assert(kCaptureRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kCooperativeLaunchTooLarge == CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
static_assert(kCooperative == CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
static_assert(kProgrammaticStreamSerialization ==
              CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(kTensorMapFloat16 == CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
static_assert(kTensorMapBfloat16 == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
static_assert(kInterleaveNone == CU_TENSOR_MAP_INTERLEAVE_NONE);
static_assert(kSwizzle128 == CU_TENSOR_MAP_SWIZZLE_128B);
static_assert(kL2Promotion128 == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
static_assert(kL2Promotion256 == CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
static_assert(kFillWithZeros == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) &&
              alignof(TensorMap) >= alignof(CUtensorMap));
static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(LaunchAttribute, id) == offsetof(CUlaunchAttribute, id));
static_assert(offsetof(LaunchAttribute, value) ==
              offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed));
static_assert(sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(LaunchConfig, grid) == offsetof(CUlaunchConfig, gridDimX));
static_assert(offsetof(LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));

// Our types are NVIDIA's, but with an int for each enum and void for each opaque struct.
template <class Ours, class Theirs>
constexpr bool same_type() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return same_type<std::remove_cv_t<std::remove_pointer_t<Ours>>,
                     std::remove_cv_t<std::remove_pointer_t<Theirs>>>();
  } else if constexpr (std::is_enum_v<Theirs>) {
    return std::is_same_v<Ours, int> && sizeof(Theirs) == sizeof(int);
  } else if constexpr (std::is_class_v<Theirs> && std::is_class_v<Ours>) {
    return sizeof(Ours) == sizeof(Theirs);
  } else {
    return std::is_same_v<Ours, Theirs> || (std::is_void_v<Ours> && std::is_class_v<Theirs>);
  }
}

template <class Result, class... Ours, class TheirResult, class... Theirs>
constexpr bool same_signature(Result (*)(Ours...), TheirResult (*)(Theirs...)) {
  return same_type<Result, TheirResult>() && (same_type<Ours, Theirs>() && ...);
}

#define CHECK_DRIVER(member, symbol, ...) \
  static_assert(same_signature(DriverFunctions().member, decltype (&(symbol))()), #symbol);
#define CHECK_NVRTC(member, symbol, ...) \
  static_assert(same_signature(NvrtcFunctions().member, decltype (&(symbol))()), #symbol);
TINYFUSE_DRIVER_FUNCTIONS(CHECK_DRIVER)
TINYFUSE_NVRTC_FUNCTIONS(CHECK_NVRTC)
CHECK_NVRTC(error_string, nvrtcGetErrorString, )

// cuda.h renames a function with a macro when a later version replaces it. The first timer is the
// exception that we keep: CUDA 12 lacks its successor, and CUDA 13 still exports it.
TEST_CASE("each driver symbol is the version that cuda.h calls") {
  const auto check_version = [](std::string_view ours, std::string_view theirs) {
    CHECK_MESSAGE((ours == theirs || ours == "cuEventElapsedTime"), std::string(ours));
  };
#define EXPANDED(symbol) #symbol
#define CHECK_VERSION(member, symbol, ...) check_version(#symbol, EXPANDED(symbol));
  TINYFUSE_DRIVER_FUNCTIONS(CHECK_VERSION)
}

}  // namespace
}  // namespace tinyfuse::cuda

#else

TEST_CASE("the declarations match NVIDIA's") {
  tinyfuse::testing::skip_program("there are no headers of CUDA 12 or later");
}

#endif
