// How threads work together: barriers, shuffles, votes, atomics and the wait for earlier kernels.
#include <algorithm>
#include <cstring>

#include "device_memory.h"
#include "machine.h"

using namespace simulator;

namespace {

void check_mask(u32 mask) {
  if (mask != ~0u) fault("only the full mask is simulated, not {:#x}", mask);
}

int vote(Gate& gate, Place place, int predicate) {
  int any = predicate != 0;
  meet(gate, place, &any, [&] {
    for (const Thread* thread : gate.waiting) any |= operands_of<int>(thread->index);
    for (const Thread* thread : gate.waiting) operands_of<int>(thread->index) = any;
  });
  return any;
}

// A named barrier counts whole warps.
void come_to_named_barrier(int id, int threads, bool wait, Place place) {
  if (id < 1 || id > 15 || threads <= 0 || threads % 32 != 0) {
    fault("{} needs an id from 1 to 15 and whole warps, not {} and {}", place.call, id, threads);
  }
  meet(own_warp().gate, place, nullptr, [&] {
    NamedBarrier& barrier = self->block->named_barriers[id];
    if (barrier.arrived > 0 && barrier.expected != threads) {
      fault("named barrier {} is told of both {} and {} threads", id, barrier.expected, threads);
    }
    barrier.expected = threads;
    barrier.arrived += 32;
    if (barrier.arrived == threads) {
      barrier.arrived = 0;
      wake(barrier.waiting);
    } else if (wait) {
      wait_in(barrier.waiting, place);
    }
  });
}

template <class Signed, class Unsigned>
u64 update(Atomic operation, Unsigned* address, Unsigned operand) {
  const Unsigned old = *address;
  Unsigned value = old + operand;
  if (operation == Atomic::add_float) {
    const auto real = [](u32 bits) { return std::bit_cast<float>(bits); };
    value = std::bit_cast<u32>(real(old) + real(operand));
  }
  if (operation == Atomic::max_signed) value = std::max<Signed>(old, operand);
  if (operation == Atomic::max_unsigned) value = std::max(old, operand);
  *address = value;
  return old;
}

}  // namespace

void __syncthreads(int line) {
  meet(self->block->gate, {"__syncthreads", line}, nullptr, [] {});
}

int __syncthreads_or(int predicate, int line) {
  return vote(self->block->gate, {"__syncthreads_or", line}, predicate);
}

void __syncwarp(u32 mask, int line) {
  check_mask(mask);
  meet(own_warp().gate, {"__syncwarp", line}, nullptr, [] {});
}

int __any_sync(u32 mask, int predicate, int line) {
  check_mask(mask);
  return vote(own_warp().gate, {"__any_sync", line}, predicate);
}

void named_barrier_wait(int id, int threads, int line) {
  come_to_named_barrier(id, threads, true, {"named_barrier_wait", line});
}

void named_barrier_arrive(int id, int threads) {
  come_to_named_barrier(id, threads, false, {"named_barrier_arrive"});
}

void simulator::shuffle(u32 mask, void* value, int bytes, int lane, bool exclusive_or, int width,
                        int line) {
  struct Exchange {
    u32 source;
    u64 given;
    u64 taken;
  };
  check_mask(mask);
  const u32 own = self->index;
  const u32 last = own | (width - 1);
  u32 source = exclusive_or ? own ^ (lane & 31) : last - (width - 1) + (lane & (width - 1));
  if (source > last) source = own;
  Exchange exchange = {source, 0, 0};
  std::memcpy(&exchange.given, value, bytes);
  Gate& gate = own_warp().gate;
  meet(gate, {exclusive_or ? "__shfl_xor_sync" : "__shfl_sync", line}, &exchange, [&] {
    const std::vector<Thread>& threads = self->block->threads;
    const auto take = [&](Exchange& taker) {
      const bool absent = taker.source >= threads.size() || threads[taker.source].exited;
      taker.taken = absent ? ~u64{0} : operands_of<Exchange>(taker.source).given;
    };
    take(exchange);
    for (const Thread* thread : gate.waiting) take(operands_of<Exchange>(thread->index));
  });
  std::memcpy(value, &exchange.taken, bytes);
}

u64 simulator::atomic(Atomic operation, void* address, int bytes, u64 operand) {
  note_poll({"an atomic"});
  const u64 polls = polls_without_progress;
  check_any(address, bytes, bytes, Access::write);
  const u64 old = bytes == 4 ? update<int, u32>(operation, static_cast<u32*>(address), operand)
                             : update<i64, u64>(operation, static_cast<u64*>(address), operand);
  const bool changed = std::memcmp(address, &old, bytes) != 0;
  polls_without_progress = changed ? 0 : polls;
  return old;
}

float load_from_other_block(const float* from) {
  note_poll({"load_from_other_block"});
  check_global(from, sizeof(float), sizeof(float), Access::read);
  return *from;
}

void peek(u64& word, const u64* from, bool wanted) {
  if (!wanted) return;
  note_poll({"peek"});
  check_global(from, sizeof(u64), sizeof(u64), Access::read);
  word = *from;
}

// Only each word is whole, so other threads may run between the two.
void peek(u64& first, u64& second, const u64* from, bool wanted) {
  if (wanted) check_global(from, 2 * sizeof(u64), 2 * sizeof(u64), Access::read);
  peek(first, from, wanted);
  peek(second, from + 1, wanted);
}

void publish(u64* to, u64 word) {
  check_global(to, sizeof(u64), sizeof(u64), Access::write);
  polls_without_progress = 0;
  *to = word;
}

void publish(u64* to, u64 first, u64 second) {
  check_global(to, 2 * sizeof(u64), 2 * sizeof(u64), Access::write);
  publish(to, first);
  publish(to + 1, second);
}

u32 nanoseconds() {
  static u32 now = 0;
  return ++now;
}

// The earlier kernels end as late as they can: when the block has done all it can without them.
void wait_for_earlier_kernels() {
  Block& block = *self->block;
  if (!block.may_overlap) return;
  const Place place = {"wait_for_earlier_kernels"};
  if (block.awaits_earlier_kernels) return wait_in(block.awaiting_earlier_kernels, place);
  block.awaits_earlier_kernels = true;
  stall(place);
  block.may_overlap = false;
  wake(block.awaiting_earlier_kernels);
}
