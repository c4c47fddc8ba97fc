// Wraps the instructions by which the blocks of one launch communicate, through L2.
#pragma once

#include "base/ptx.cuh"

#ifdef __CUDACC__
// These read and write each 64-bit word whole, and order nothing. A read that is not `wanted`
// leaves the words as they are; unlike a branch around it, that lets several reads overlap.
DEVICE void peek(u64& word, const u64* from, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.gpu.global.b64 %0, [%1]; }"
               : "+l"(word)
               : "l"(from), "r"(static_cast<int>(wanted))
               : "memory");
}

DEVICE void peek(u64& first, u64& second, const u64* from, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2]; }"
      : "+l"(first), "+l"(second)
      : "l"(from), "r"(static_cast<int>(wanted))
      : "memory");
}

DEVICE void publish(u64* to, u64 word) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
}

DEVICE void publish(u64* to, u64 first, u64 second) {
  asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(first), "l"(second)
               : "memory");
}

// With one of these before a word is published and one after it is read, the reader sees whatever
// the writer had seen.
DEVICE void fence_grid() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// The reader's half of `fence_grid`. From CUDA 12.8 on it only empties L1, and waits for no store.
DEVICE void fence_after_reading() {
#if OLDEST_ARCH >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  fence_grid();
#endif
}

// Reads the host's memory past every cache, so a word that this thread stored there has arrived
// once it is read back. A system-wide fence would do as well, but the driver leaks host memory for
// each one in a kernel that it loads.
DEVICE int read_back(const int* from) {
  int word;
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
  asm volatile("ld.mmio.relaxed.sys.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
#else
  asm volatile("fence.acq_rel.sys; ld.relaxed.sys.b32 %0, [%1];"
               : "=r"(word)
               : "l"(from)
               : "memory");
#endif
  return word;
}

// A clock that all blocks share.
DEVICE u32 nanoseconds() {
  u32 now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}

// The clock of this multiprocessor.
DEVICE u32 cycles() { return clock(); }

// Tells the compiler that an address is in global memory.
DEVICE void* global_pointer(u64 address) {
  void* pointer = reinterpret_cast<void*>(address);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}
#endif
