// Wraps the instructions of sm_90a: the tile copy engine (TMA) and wgmma.
#pragma once

#include "base/ptx_barrier.cuh"

#ifdef __CUDACC__
// How TMA sees a tensor. The driver encodes it.
struct alignas(128) TensorMap {
  unsigned char bytes[128];
};

DEVICE void barrier_arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(bytes)
               : "memory");
}

// Shows this thread's writes to shared memory to TMA and wgmma.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True for one lane. The whole warp must call it. Behind it, the compiler knows that a copy's
// operands are the warp's, and issues it several times as fast.
DEVICE bool elect_one() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  return is_elected != 0;
}

// Starts copying bytes to shared memory. Both addresses and the count are multiples of 16.
DEVICE void load_bytes(void* to, const void* from, int bytes, Barrier& done, bool once) {
  asm volatile(
#if OLDEST_ARCH >= 1000
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint "
#else
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
#endif
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(l2_policy(once))
      : "memory");
}

// Starts copying the map's box at these coordinates, innermost first, to shared memory.
DEVICE void load_tile(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

DEVICE void load_tile(void* to, const TensorMap& map, Barrier& done, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// A pair is a cluster of two blocks, which run on neighbouring multiprocessors. These two copy the
// box to the same place in both, and report to the same barrier in each.
DEVICE void load_tile_for_pair(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], 3;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

DEVICE void load_tile_for_pair(void* to, const TensorMap& map, Barrier& done, int x, int y, int z,
                               int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], 3;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// Arrives at this barrier's place in the pair's block 0 or 1, which must not have ended.
DEVICE void barrier_arrive_in(Barrier& barrier, int block) {
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(&barrier)),
      "r"(block)
      : "memory");
}

// __syncthreads for both blocks of a pair.
DEVICE void sync_pair() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A hint that a load through this map is coming.
DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// A warpgroup gives registers back to its block, or takes more.
template <int Count>
DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of the warpgroup's committed groups but the newest `Pending`.
template <int Pending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <int Count>
DEVICE void pin(float (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// An instruction names each of its registers, so the operand lists are spelled by macros.
// clang-format off
#define SUMS_8(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), \
  "+f"(sums[(i) + 4]), "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])
#define SUMS_16(i) SUMS_8(i), SUMS_8((i) + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16((i) + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32((i) + 32)
#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define SEVENTY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6)
#define NAMES_16 TEN() "%10,%11,%12,%13,%14,%15"
#define NAMES_32 TEN() TEN(1) TEN(2) "%30,%31"
#define NAMES_48 TEN() TEN(1) TEN(2) TEN(3) "%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_64 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63"
#define NAMES_72 SEVENTY "%70,%71"
#define NAMES_80 NAMES_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_96 SEVENTY TEN(7) TEN(8) "%90,%91,%92,%93,%94,%95"
#define NAMES_112 SEVENTY TEN(7) TEN(8) TEN(9) TEN(10) "%110,%111"
#define NAMES_128 SEVENTY TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127"

// Starts sums[64 x N] = a[64 x 16] * b[N x 16] transposed, plus the old sums if `accumulate`. The
// operands are descriptors of shared memory. Warp w holds rows 16 w to 16 w + 15, and each four
// registers of a lane hold eight more columns, as in mma. The last argument picks the type.
// An operand that is transposed has its 64 or N values side by side, and not its 16.
#define WITH_TURNS(A, B) ", %" #A ", %" #B
#define NO_TURNS(A, B) ""
#define DEFINE_WGMMA(T, KIND, TURNS, N, NAMES, A, B, ACCUMULATE, TURN_A, TURN_B, ...)      \
  template <bool TransposedA = false, bool TransposedB = false>                            \
  DEVICE void wgmma(float (&sums)[(N) / 2], u64 a, u64 b, bool accumulate, T) {            \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0;\n"                   \
                 "wgmma.mma_async.sync.aligned.m64n" #N KIND                               \
                 " {" NAMES "}, %" #A ", %" #B ", p, 1, 1" TURNS(TURN_A, TURN_B) "; }"     \
                 : __VA_ARGS__ : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)),        \
                   "n"(int{TransposedA}), "n"(int{TransposedB}));                          \
  }
#define DEFINE_WIDTHS(T, KIND, TURNS) \
  DEFINE_WGMMA(T, KIND, TURNS, 32, NAMES_16, 16, 17, 18, 19, 20, SUMS_16(0)) \
  DEFINE_WGMMA(T, KIND, TURNS, 64, NAMES_32, 32, 33, 34, 35, 36, SUMS_32(0)) \
  DEFINE_WGMMA(T, KIND, TURNS, 96, NAMES_48, 48, 49, 50, 51, 52, SUMS_32(0), SUMS_16(32)) \
  DEFINE_WGMMA(T, KIND, TURNS, 128, NAMES_64, 64, 65, 66, 67, 68, SUMS_64(0)) \
  DEFINE_WGMMA(T, KIND, TURNS, 144, NAMES_72, 72, 73, 74, 75, 76, SUMS_64(0), SUMS_8(64)) \
  DEFINE_WGMMA(T, KIND, TURNS, 160, NAMES_80, 80, 81, 82, 83, 84, SUMS_64(0), SUMS_16(64)) \
  DEFINE_WGMMA(T, KIND, TURNS, 192, NAMES_96, 96, 97, 98, 99, 100, SUMS_64(0), SUMS_32(64)) \
  DEFINE_WGMMA(T, KIND, TURNS, 224, NAMES_112, 112, 113, 114, 115, 116, SUMS_64(0), SUMS_32(64), SUMS_16(96)) \
  DEFINE_WGMMA(T, KIND, TURNS, 256, NAMES_128, 128, 129, 130, 131, 132, SUMS_64(0), SUMS_64(64))
// wgmma_from_registers starts sums[64 x 64] += a[64 x 16] * b[16 x 64], with `a` held as in mma
// and the 64 columns of `b` adjacent in shared memory.
#define DEFINE_WGMMAS(T)                                                                   \
  DEFINE_WIDTHS(T, "k16.f32." #T "." #T, WITH_TURNS)                                       \
  DEVICE void wgmma_from_registers(float (&sums)[32], const u32 (&a)[4], u64 b, T) {       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." #T "." #T                   \
                 " {" NAMES_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"                 \
                 : SUMS_32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));       \
  }
// clang-format on

DEFINE_WGMMAS(f16)

DEFINE_WGMMAS(bf16)

// Each 16 bits of an operand hold two values here, and neither can be transposed.
DEFINE_WIDTHS(f8, "k32.f32.e4m3.e4m3", NO_TURNS)
#endif
