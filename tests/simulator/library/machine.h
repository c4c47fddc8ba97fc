// The simulated card: a launch's blocks and threads, and how an instruction pauses and wakes them.
// One thread runs at a time, under the driver's lock.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <list>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "fiber.h"
#include "support/format.h"
#include "twin.h"

namespace simulator {

// Few multiprocessors, so that a persistent kernel walks several tiles even on a small problem.
inline constexpr int kMultiprocessors = 3;
inline constexpr int kThreadsPerMultiprocessor = 2048;
inline constexpr int kSharedPerMultiprocessor = 228 * 1024;
inline constexpr int kReservedShared = 1024;  // so a block's shared addresses start here
inline constexpr int kPoison = 0xff;          // NaN in every float type

struct Launch {
  std::string name;
  const Entry* entry = nullptr;
  u32 blocks = 0;
  u32 threads = 0;
  u32 shared_bytes = 0;
  bool dependent = false;
  std::vector<void*> arguments;
};

// Runs the whole grid. Returns the diagnosis of its first fault, or nothing.
std::string run(const Launch& launch);

// How many of the launch's blocks the card holds at once.
u32 resident_blocks(const Launch& launch);

struct Thread;
struct Block;

// Where a paused thread stands. The line is 0 if it is not known.
struct Place {
  const char* call = "";
  int line = 0;
};

// Where the threads of a warp, a warpgroup or a block meet.
struct Gate {
  size_t expected = 0;  // those that have not exited
  u64 round = 0;
  std::vector<Thread*> waiting;
};

// Bytes on their way to shared memory.
struct Copy {
  void* to;
  Packet packet;
  int group;
  size_t bytes = sizeof(Packet);
};

struct Tile {
  std::byte* to;
  std::vector<std::byte> bytes;
};

struct MemoryBarrier {
  int arrivals = 0;  // in each phase
  int missing = 0;   // in this one
  i64 announced_bytes = 0;
  int parity = 0;
  std::vector<Tile> tiles;
  std::vector<Thread*> waiting;
};

struct NamedBarrier {
  int expected = 0;
  int arrived = 0;
  std::vector<Thread*> waiting;
};

// The true values of registers that unfinished wgmmas accumulate in, as a matrix of 64 rows.
struct Accumulator {
  std::array<float*, 128> registers;
  int columns = 0;
  std::vector<float> sums;
};

// An operand of wgmma as it was at issue. One that came from registers has no descriptor.
struct Operand {
  u64 descriptor = 0;
  int lines = 0;  // the rows of `a`, or the columns of `b`
  bool transposed = false;
  std::vector<uint16_t> values;
};

struct Product {
  std::shared_ptr<Accumulator> accumulator;
  Operand a;
  Operand b;
  bool accumulate = false;
  Element element = Element::f16;
  int group = 0;
};

struct Warp {
  u32 ready = 0;  // a bit for each lane that can run
  Gate gate;
};

struct Warpgroup {
  Gate gate;
  std::list<Product> products;
  int committed = 0;
};

struct Thread {
  Fiber fiber;
  Block* block = nullptr;
  u32 index = 0;
  bool exited = false;
  Place place;
  void* operands = nullptr;  // what it brought to a gate
  u32 polls = 0;
  std::vector<Copy> copies;
  int committed = 0;
};

struct Block {
  Block(const Launch& launch, u32 index);

  const Launch& launch;
  u32 index;
  std::vector<std::byte> storage;
  std::byte* shared;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  Gate gate;
  Block* partner = nullptr;  // in a pair
  int pair_syncs = 0;        // that the whole block has come to
  std::vector<Thread*> awaiting_partner;
  std::array<NamedBarrier, 16> named_barriers;
  std::map<u32, MemoryBarrier> memory_barriers;  // by offset
  bool may_overlap;                              // with earlier kernels: it has not yet waited
  bool awaits_earlier_kernels = false;
  std::vector<Thread*> awaiting_earlier_kernels;  // all but the first, which stalls
  std::vector<Thread*> stalled;
  std::vector<Thread*> polling;
  std::minstd_rand random;
};

// The running thread.
inline Thread* self = nullptr;

// Pauses until another thread wakes this one from `waiting`.
void wait_in(std::vector<Thread*>& waiting, Place place);
void wake(std::vector<Thread*>& waiting);

// Pauses until no other thread of the block can run: the slowest that hardware could be.
void stall(Place place);

// Reads of what another thread may change now and then let the other threads and blocks run.
// A long run of them with no progress anywhere is a deadlock.
void note_poll(Place place);
inline u64 polls_without_progress = 0;

// Waits for the gate's other threads. One of them gets true, and must then open the gate.
bool gather(Gate& gate, Place place, void* operands);
void open(Gate& gate);

// Once all have come, one thread does the `work` of all.
template <class Work>
void meet(Gate& gate, Place place, void* operands, Work&& work) {
  if (!gather(gate, place, operands)) return;
  work();
  open(gate);
}

// The operands that a thread of this block brought to its gate.
template <class T>
T& operands_of(u32 thread) {
  return *static_cast<T*>(self->block->threads[thread].operands);
}

inline Warp& own_warp() { return self->block->warps[self->index / 32]; }

// Ends the launch. Stacks are dropped, not unwound, so no local of a caller may own memory.
[[noreturn]] void abandon(fmt::string_view format, fmt::format_args arguments);

template <class... Arguments>
[[noreturn]] void fault(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  abandon(format, fmt::make_format_args(arguments...));
}

}  // namespace simulator
