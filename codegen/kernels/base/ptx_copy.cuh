// Wraps cp.async and ldmatrix, which move tensor-core tiles through shared memory without TMA.
#pragma once

#include "base/ptx.cuh"

#ifdef __CUDACC__
// Starts copying 16 bytes from global to shared memory, or filling them with zeros.
DEVICE void copy_async(void* to, const void* from, bool in_bounds) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(in_bounds ? 16 : 0)
               : "memory");
}

// The same with no zeros, and with an l2_policy.
DEVICE void copy_weights_async(void* to, const void* from, bool once) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(
                   shared_address(to)),
               "l"(from), "l"(l2_policy(once))
               : "memory");
}

// This one also brings the rest of the line into L2. It takes no l2_policy, since in a tile's
// loader ptxas 12 and 13 make an instruction of that which reads registers that were never set.
DEVICE void copy_packet_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(to)),
               "l"(from)
               : "memory");
}

DEVICE void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the newest `Pending`.
template <int Pending>
DEVICE void copy_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four 8 x 8 matrices of 16-bit values. Lane l points at row l % 8 of matrix l / 8.
DEVICE void load_matrices(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void load_matrices_transposed(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}
#endif
