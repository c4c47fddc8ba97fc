// Wraps the mbarrier of sm_80 and later, by which some threads or copies tell others of their end.
#pragma once

#include "base/ptx.cuh"

#ifdef __CUDACC__
// A phase ends when its arrivals have come, and any bytes that they announced have landed.
struct Barrier {
  u64 state;
};

DEVICE void barrier_init(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals)
               : "memory");
}

DEVICE void barrier_arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Arrives once this thread's copy_async calls so far have landed, and does not wait for that.
DEVICE void barrier_arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 has already ended.
DEVICE void barrier_wait(Barrier& barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
#if OLDEST_ARCH >= 900
      "retry: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
#else
      "retry: mbarrier.test_wait.parity.shared.b64 ended, [%0], %1;\n"
#endif
      "@!ended bra retry; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}
#endif
