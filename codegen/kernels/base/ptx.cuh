// Basic types, and the inline PTX that every tier may use. All inline PTX lives in the ptx*.cuh
// files, between `#ifdef __CUDACC__` and its `#endif`; the tests' simulator supplies host twins.
#pragma once

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__

// The oldest card whose instructions a kernel keeps to.
#ifndef OLDEST_ARCH
#define OLDEST_ARCH __CUDA_ARCH__
#endif

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using i8 = signed char;

// The 16-bit types are only stored. Arithmetic on them is done in f32.
struct f16 {
  unsigned short bits;
};
struct bf16 {
  unsigned short bits;
};

// FP8's E4M3, for the tensor cores of sm_89 and later.
struct f8 {
  unsigned char bits;
};

// Sixteen bytes: the most that a thread moves at once.
struct alignas(16) Packet {
  u32 words[4];
};

DEVICE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

DEVICE float widen(bf16 x) { return __uint_as_float(u32{x.bits} << 16); }

// Unlike a cast, this is one that the compiler cannot undo.
DEVICE i64 widen(int x) {
  i64 wide;
  asm("cvt.s64.s32 %0, %1;" : "=l"(wide) : "r"(x));
  return wide;
}

DEVICE f16 to_f16(float x) {
  f16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
}

DEVICE bf16 to_bf16(float x) {
#if OLDEST_ARCH >= 800
  bf16 narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
#else
  const u32 bits = __float_as_uint(x);
  const u32 rounded = bits + 0x7fff + (bits >> 16 & 1);
  return {static_cast<unsigned short>(x == x ? rounded >> 16 : 0x7fff)};
#endif
}

// Two values, rounded and side by side in one register. The last argument picks the type.
DEVICE u32 pack(float low, float high, f16) {
#if OLDEST_ARCH >= 800
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return to_f16(low).bits | u32{to_f16(high).bits} << 16;
#endif
}

DEVICE u32 pack(float low, float high, bf16) {
#if OLDEST_ARCH >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return to_bf16(low).bits | u32{to_bf16(high).bits} << 16;
#endif
}

// A magnitude past 448 becomes that.
DEVICE u32 pack(float low, float high, f8) {
#if OLDEST_ARCH >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto code_of = [](float x) {
    // Floats next to 2^14 are 2^-9 apart, as the subnormals are.
    const float size = fminf(fabsf(x), 448.0f);
    const u32 bits = __float_as_uint(size) - (120 << 23);
    const u32 code = size < 0x1p-6f ? __float_as_uint(size + 0x1p14f) & 0xf
                                    : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return x == x ? (__float_as_uint(x) >> 24 & 0x80) | code : 0x7f;
  };
  return code_of(low) | code_of(high) << 8;
#endif
}

// x == x, which the compiler cannot merge into another comparison.
DEVICE bool is_number(float x) {
  u32 holds;
  asm("set.num.u32.f32 %0, %1, %1;" : "=r"(holds) : "f"(x));
  return holds != 0;
}

DEVICE float max_keeping_nan(float a, float b) {
#if OLDEST_ARCH >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within two units of the last place, over the whole range, and with no branch.
DEVICE float divide_fast(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Good to about 11 bits, so only for results that are stored in 16.
DEVICE float tanh_fast(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The block's shared memory, aligned to 1024 bytes, seen as a T.
template <class T>
DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<T*>(shared_bytes);
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// threadIdx.x, hidden from the compiler. Otherwise it works out all that depends on the thread
// before the persistent kernel's loop, for every stage, and runs out of registers.
DEVICE u32 own_thread() {
  u32 thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  return thread;
}

// Named barrier `id` (1 to 15) opens when `threads` have come to it, by either call.
DEVICE void named_barrier_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Reads data that is used once, past the L1 cache. It stays on its side of any wait. From sm_80 on,
// it can have L2 fetch the 256 bytes around it too.
DEVICE Packet load_once(const void* from, bool with_neighbours = false) {
  Packet packet;
#if OLDEST_ARCH >= 800
  if (with_neighbours) {
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(packet.words[0]), "=r"(packet.words[1]), "=r"(packet.words[2]),
                   "=r"(packet.words[3])
                 : "l"(from)
                 : "memory");
    return packet;
  }
#endif
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(packet.words[0]), "=r"(packet.words[1]), "=r"(packet.words[2]),
                 "=r"(packet.words[3])
               : "l"(from)
               : "memory");
  return packet;
}

// L2 drops what is read `once` before anything else.
DEVICE u64 l2_policy(bool once) {
  u64 policy;
  if (once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// A hint, which nothing waits for.
DEVICE void prefetch_to_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// The same for a span, whose ends are multiples of 16. The whole warp calls it.
DEVICE void prefetch_span(const void* from, int bytes) {
#if OLDEST_ARCH >= 900
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p cp.async.bulk.prefetch.L2.global [%0], %1; "
      "}" ::"l"(from),
      "r"(bytes));
#else
#pragma unroll 1
  for (int at = own_thread() % 32 * 128; at < bytes; at += 32 * 128)
    prefetch_to_l2(static_cast<const char*>(from) + at);
#endif
}

// Reads what another block of this launch wrote, from L2.
DEVICE float load_from_other_block(const float* from) {
  float value;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(value) : "l"(from) : "memory");
  return value;
}

// Adds one to a count that blocks share, and gives its old value. Whoever takes a later ticket sees
// what was written before this one was taken.
DEVICE int take_ticket(int* count) {
  int old;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(old) : "l"(count) : "memory");
  return old;
}

// Adds to four adjacent floats, each atomically.
DEVICE void add_packet(float* to, float a, float b, float c, float d) {
#if OLDEST_ARCH >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(a), "f"(b), "f"(c),
               "f"(d)
               : "memory");
#else
  atomicAdd(to, a), atomicAdd(to + 1, b), atomicAdd(to + 2, c), atomicAdd(to + 3, d);
#endif
}

// Dependent launch. Once every block has called start_next_kernel(), the next kernel may begin.
// Until it has called wait_for_earlier_kernels(), it must write nothing, and read nothing that a
// kernel of the same program writes. Without dependent launch both do nothing.
DEVICE void start_next_kernel() {
#if OLDEST_ARCH >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_earlier_kernels() {
#if OLDEST_ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
#endif
