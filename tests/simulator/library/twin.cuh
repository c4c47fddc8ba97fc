// The rest of what a kernel is compiled behind, after twin.h: CUDA's keywords, and the twins that
// are templates or need no help from the library.

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define DEVICE inline

#define threadIdx (simulator::Index{simulator::thread_index(), 0, 0})
#define blockIdx (simulator::Index{simulator::block_index(), 0, 0})
#define blockDim (simulator::Index{simulator::block_threads(), 1, 1})
#define gridDim (simulator::Index{simulator::grid_blocks(), 1, 1})

extern "C" {
float fmaf(float, float, float);
float fmaxf(float, float);
float fminf(float, float);
float fabsf(float);
float expf(float);
float logf(float);
float sqrtf(float);
float sinf(float);
float cosf(float);
float tanhf(float);
float erff(float);
float floorf(float);
float powf(float, float);
float fmodf(float, float);
float copysignf(float, float);
}

inline bool is_number(float x) { return x == x; }
inline float max_keeping_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float __logf(float x) { return logf(x); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }

// The fast division multiplies by a reciprocal, which is flushed to zero for a huge divisor.
inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126f ? x * (0.0f / y) : x / y; }

#define SIMULATOR_INTEGER(T, MAX)                                                \
  inline T min(T a, T b) { return a < b ? a : b; }                               \
  inline T max(T a, T b) { return a < b ? b : a; }                               \
  inline T atomicAdd(T* address, T value) {                                      \
    return simulator::atomic(simulator::Atomic::add, address, sizeof(T), value); \
  }                                                                              \
  inline T atomicMax(T* address, T value) {                                      \
    return simulator::atomic(simulator::Atomic::MAX, address, sizeof(T), value); \
  }
SIMULATOR_INTEGER(int, max_signed)
SIMULATOR_INTEGER(i64, max_signed)
SIMULATOR_INTEGER(u32, max_unsigned)
SIMULATOR_INTEGER(u64, max_unsigned)
inline u32 min(u32 a, int b) { return min(a, static_cast<u32>(b)); }
inline u32 min(int a, u32 b) { return min(static_cast<u32>(a), b); }
inline u32 max(u32 a, int b) { return max(a, static_cast<u32>(b)); }
inline u32 max(int a, u32 b) { return max(static_cast<u32>(a), b); }

template <class T>
T __shfl_sync(u32 mask, T value, int lane, int width = 32, int line = __builtin_LINE()) {
  simulator::shuffle(mask, &value, sizeof(T), lane, false, width, line);
  return value;
}

template <class T>
T __shfl_xor_sync(u32 mask, T value, int lanes, int width = 32, int line = __builtin_LINE()) {
  simulator::shuffle(mask, &value, sizeof(T), lanes, true, width, line);
  return value;
}

inline bool elect_one() {
  __syncwarp();
  return threadIdx.x % 32 == 0;
}

inline u32 cycles() { return 1000 * nanoseconds(); }
inline u32 own_thread() { return threadIdx.x; }
inline int __clz(int bits) { return bits == 0 ? 32 : __builtin_clz(bits); }
inline int __ffsll(i64 bits) { return __builtin_ffsll(bits); }

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i)
    result |= static_cast<u32>((u64{high} << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xff)
              << 8 * i;
  return result;
}

inline void* global_pointer(u64 address) { return reinterpret_cast<void*>(address); }

template <class T>
T& shared_memory() {
  return *static_cast<T*>(simulator::shared_bytes());
}

template <int Pending>
void copy_wait() {
  simulator::copy_wait(Pending);
}

template <int Pending>
void wgmma_wait(int line = __builtin_LINE()) {
  simulator::wgmma_wait(Pending, line);
}

template <class T>
float half_of(u32 pair, int i) {
  return widen(T{static_cast<unsigned short>(pair >> 16 * i)});
}

template <class T>
u32 subtract_pairs(u32 a, u32 b, T) {
  return pack(half_of<T>(a, 0) - half_of<T>(b, 0), half_of<T>(a, 1) - half_of<T>(b, 1), T{});
}

template <class T>
u32 multiply_pairs(u32 a, u32 b, T) {
  return pack(half_of<T>(a, 0) * half_of<T>(b, 0), half_of<T>(a, 1) * half_of<T>(b, 1), T{});
}

#define SIMULATOR_PRODUCTS(T)                                                               \
  inline void mma(float(&sums)[4], const u32(&a)[4], const u32(&b)[2], T) {                 \
    simulator::mma(sums, a, b, simulator::Element::T);                                      \
  }                                                                                         \
  template <bool TransposedA = false, bool TransposedB = false, int Count>                  \
  void wgmma(float(&sums)[Count], u64 a, u64 b, bool accumulate, T) {                       \
    static_assert(Count % 4 == 0 && Count <= 128);                                          \
    simulator::wgmma(sums, 2 * Count, a, b, accumulate, simulator::Element::T, TransposedA, \
                     TransposedB);                                                          \
  }                                                                                         \
  inline void wgmma_from_registers(float(&sums)[32], const u32(&a)[4], u64 b, T) {          \
    simulator::wgmma_from_registers(sums, a, b, simulator::Element::T);                     \
  }
SIMULATOR_PRODUCTS(f16)
SIMULATOR_PRODUCTS(bf16)
SIMULATOR_PRODUCTS(f8)

// One thread runs at a time and sees every earlier write, so fences have nothing to do. The next
// kernel is always held to the rules of having started early. Registers are not counted.
inline u32 mask_and_set(u32 bits, u32 mask, u32 others) { return (bits & mask) | others; }
inline int take_ticket(int* count) { return atomicAdd(count, 1); }
inline void atomicAdd(float* address, float value) {
  simulator::atomic(simulator::Atomic::add_float, address, 4, __float_as_uint(value));
}
inline void add_packet(float* to, float a, float b, float c, float d) {
  atomicAdd(to, a), atomicAdd(to + 1, b), atomicAdd(to + 2, c), atomicAdd(to + 3, d);
}
inline void fence_async() {}
inline void fence_grid() {}
inline void fence_after_reading() {}
inline int read_back(const int* from) { return *from; }
inline void wgmma_fence() {}
inline void start_next_kernel() {}
inline void prefetch_map(const TensorMap&) {}
template <int Count>
void pin(float (&)[Count]) {}
template <int Count>
void lower_registers() {
  static_assert(Count >= 24 && Count <= 256 && Count % 8 == 0);
}
template <int Count>
void raise_registers() {
  lower_registers<Count>();
}

namespace simulator {

template <auto Kernel, class = decltype(Kernel)>
struct Caller;

template <auto Kernel, class... Parameters>
struct Caller<Kernel, void (*)(Parameters...)> {
  static constexpr int kBytes[] = {sizeof(Parameters)..., 0};

  // The arguments lie in the driver's memory, which the kernel itself may not read.
  template <int... Positions>
  [[gnu::no_sanitize("kernel-address", "alignment")]] static void call(void* const* arguments) {
    Kernel(*static_cast<Parameters*>(arguments[Positions])...);
  }

  // Takes the arguments of __launch_bounds__.
  template <u32 Cluster>
  static constexpr Entry entry(int max_threads = 1024, int = 0) {
    return {call<__integer_pack(sizeof...(Parameters))...>, max_threads, sizeof...(Parameters),
            kBytes, Cluster};
  }
};

}  // namespace simulator
