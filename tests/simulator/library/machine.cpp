// The scheduler. It picks unkind orders on purpose: each warp runs as far as it can before the next
// starts, and warps, lanes and blocks are shuffled, with seeds that depend on the launch alone.
#include "machine.h"

#include <algorithm>
#include <bit>
#include <csignal>
#include <cstring>
#include <numeric>
#include <utility>

#include "device_memory.h"

namespace simulator {
namespace {

constexpr u32 kPollsPerTurn = 16;
constexpr u64 kPollsInDeadlock = 1 << 20;

std::string diagnosis;

std::minstd_rand seeded(const Launch& launch, u32 salt) {
  return std::minstd_rand(std::hash<std::string>()(launch.name + std::to_string(salt)));
}

void make_ready(const Thread& thread) {
  thread.block->warps[thread.index / 32].ready |= 1u << thread.index % 32;
}

std::array<Gate*, 3> gates_of(const Thread& thread) {
  Block& block = *thread.block;
  return {&block.warps[thread.index / 32].gate, &block.warpgroups[thread.index / 128].gate,
          &block.gate};
}

void thread_body() {
  const Launch& launch = self->block->launch;
  launch.entry->call(launch.arguments.data());
  self->exited = true;
  self->place = {"exited"};
  polls_without_progress = 0;
  for (Gate* gate : gates_of(*self)) {
    --gate->expected;
    if (gate->expected > 0 && gate->waiting.size() == gate->expected) make_ready(*gate->waiting[0]);
  }
  self->fiber.pause();
}

void run_warp(Block& block, u32 warp) {
  u32& ready = block.warps[warp].ready;
  const bool upwards = block.random() % 2 == 0;
  while (ready != 0 && diagnosis.empty()) {
    const int lane = upwards ? std::countr_zero(ready) : 31 - std::countl_zero(ready);
    ready &= ~(1u << lane);
    self = &block.threads[warp * 32 + lane];
    self->fiber.resume(thread_body);
    if (self->exited) self->fiber.discard();
  }
}

// Runs until every thread has exited, polls or is stuck.
void run_block(Block& block) {
  wake(block.polling);
  std::vector<u32> order;
  while (diagnosis.empty()) {
    order.clear();
    for (u32 warp = 0; warp < block.warps.size(); ++warp) {
      if (block.warps[warp].ready != 0) order.push_back(warp);
    }
    std::shuffle(order.begin(), order.end(), block.random);
    for (const u32 warp : order) run_warp(block, warp);
    if (!order.empty()) continue;
    if (block.stalled.empty()) return;
    std::swap(block.stalled[block.random() % block.stalled.size()], block.stalled.back());
    make_ready(*block.stalled.back());
    block.stalled.pop_back();
  }
}

bool can_run(const Block& block) {
  return std::ranges::any_of(block.warps, [](const Warp& warp) { return warp.ready != 0; });
}

// The blocks of a pair wake each other. Each runs as far as it can before the other does.
void run_cluster(std::list<Block>& blocks) {
  do {
    for (Block& block : blocks) run_block(block);
  } while (diagnosis.empty() && std::ranges::any_of(blocks, can_run));
}

std::list<Block> start_cluster(const Launch& launch, u32 cluster) {
  std::list<Block> blocks;
  for (u32 i = 0; i < launch.entry->cluster; ++i)
    blocks.emplace_back(launch, cluster * launch.entry->cluster + i);
  if (blocks.size() == 2) {
    blocks.front().partner = &blocks.back();
    blocks.back().partner = &blocks.front();
    if (blocks.front().random() % 2 == 0) blocks.reverse();
  }
  return blocks;
}

std::string describe(const Block& block) {
  const auto place_of = [&](size_t thread) {
    const auto [call, line] = block.threads[thread].place;
    return line == 0 ? std::string(call) : fmt::format("{} on line {}", call, line);
  };
  std::string text;
  for (size_t first = 0, end = 0; first < block.threads.size(); first = end) {
    while (end < block.threads.size() && place_of(end) == place_of(first)) ++end;
    text += fmt::format("\n  block {}, threads {} to {}: {}", block.index, first, end - 1,
                        place_of(first));
  }
  for (const auto& [offset, barrier] : block.memory_barriers) {
    if (barrier.waiting.empty()) continue;
    text += fmt::format("\n  the barrier at shared offset {} lacks {} of {} arrivals, and {} bytes",
                        offset, barrier.missing, barrier.arrivals, barrier.announced_bytes);
  }
  return text;
}

// What is wrong with a block in which no thread will run again, if anything.
std::string check_ending(const Block& block) {
  const std::string place = fmt::format("kernel {}, block {}", block.launch.name, block.index);
  if (block.gate.expected > 0) return place + ": deadlock" + describe(block);
  if (block.may_overlap)
    return place + ": a dependent launch never called wait_for_earlier_kernels";
  for (const auto& [offset, barrier] : block.memory_barriers) {
    if (barrier.tiles.empty()) continue;
    return fmt::format("{}: ended with no barrier_wait for the load_tile on shared offset {}",
                       place, offset);
  }
  for (const Warpgroup& warpgroup : block.warpgroups) {
    if (!warpgroup.products.empty()) return place + ": ended with no wgmma_wait for a wgmma";
  }
  return "";
}

// The host traps on a division whose result is undefined on the GPU.
class DivisionTrap {
 public:
  DivisionTrap() {
    struct sigaction action = {};
    action.sa_handler = [](int) { fault("integer division by zero, or its overflow"); };
    action.sa_flags = SA_NODEFER;  // the handler never returns to unblock the signal
    sigaction(SIGFPE, &action, &previous_);
  }
  DivisionTrap(const DivisionTrap&) = delete;
  DivisionTrap& operator=(const DivisionTrap&) = delete;
  ~DivisionTrap() { sigaction(SIGFPE, &previous_, nullptr); }

 private:
  struct sigaction previous_ = {};
};

}  // namespace

Block::Block(const Launch& launch, u32 index)
    : launch(launch),
      index(index),
      storage(launch.shared_bytes + 1024, std::byte{kPoison}),
      shared(storage.data() + -reinterpret_cast<uintptr_t>(storage.data()) % 1024),
      threads(launch.threads),
      warps((launch.threads + 31) / 32),
      warpgroups((launch.threads + 127) / 128),
      may_overlap(launch.dependent),
      random(seeded(launch, index)) {
  for (u32 i = 0; i < launch.threads; ++i) {
    threads[i].block = this;
    threads[i].index = i;
    make_ready(threads[i]);
    for (Gate* shared_gate : gates_of(threads[i])) ++shared_gate->expected;
  }
}

u32 resident_blocks(const Launch& launch) {
  const u32 by_threads = kThreadsPerMultiprocessor / ((launch.threads + 31) / 32 * 32);
  const u32 by_memory = kSharedPerMultiprocessor / (launch.shared_bytes + kReservedShared);
  return kMultiprocessors * std::min({by_threads, by_memory, 32u});
}

std::string run(const Launch& launch) {
  if (!launch.dependent) settle_writes();
  const DivisionTrap trap;
  polls_without_progress = 0;
  diagnosis.clear();
  std::vector<u32> unstarted(launch.blocks / launch.entry->cluster);
  std::iota(unstarted.begin(), unstarted.end(), 0);
  std::shuffle(unstarted.begin(), unstarted.end(), seeded(launch, launch.blocks));

  // A cluster stays resident only while it polls; otherwise one runs after the other.
  std::list<std::list<Block>> resident;
  while (diagnosis.empty() && !(unstarted.empty() && resident.empty())) {
    if (!unstarted.empty() && resident.size() < resident_blocks(launch) / launch.entry->cluster) {
      resident.push_front(start_cluster(launch, unstarted.back()));
      unstarted.pop_back();
    }
    std::list<Block>& blocks = resident.front();
    run_cluster(blocks);
    if (!diagnosis.empty()) break;
    if (std::ranges::all_of(blocks, [](const Block& block) { return block.polling.empty(); })) {
      for (const Block& block : blocks)
        diagnosis = diagnosis.empty() ? check_ending(block) : diagnosis;
      resident.pop_front();
    } else if (polls_without_progress < kPollsInDeadlock) {
      resident.splice(resident.end(), resident, resident.begin());
    } else {
      diagnosis = fmt::format("kernel {}: deadlock, with {} blocks resident and {} not started",
                              launch.name, resident.size() * launch.entry->cluster,
                              unstarted.size() * launch.entry->cluster);
      for (const std::list<Block>& cluster : resident) {
        for (const Block& stuck : cluster) diagnosis += describe(stuck);
      }
    }
  }
  return diagnosis;
}

void wait_in(std::vector<Thread*>& waiting, Place place) {
  self->place = place;
  waiting.push_back(self);
  self->fiber.pause();
}

void wake(std::vector<Thread*>& waiting) {
  for (const Thread* thread : waiting) make_ready(*thread);
  waiting.clear();
}

void stall(Place place) { wait_in(self->block->stalled, place); }

void note_poll(Place place) {
  ++polls_without_progress;
  if (++self->polls % kPollsPerTurn == 0) wait_in(self->block->polling, place);
}

bool gather(Gate& gate, Place place, void* operands) {
  self->operands = operands;
  self->place = place;
  if (!gate.waiting.empty()) {
    const Thread& first = *gate.waiting[0];
    if (first.place.call != place.call && std::strcmp(first.place.call, place.call) != 0) {
      fault("calls {} while thread {} is in {}", place.call, first.index, first.place.call);
    }
  }
  const u64 round = gate.round;
  if (gate.waiting.size() + 1 < gate.expected) wait_in(gate.waiting, place);
  // A thread that is woken at a closed gate was waiting for one that has exited.
  if (gate.round != round) return false;
  if (gate.waiting.size() == gate.expected) std::erase(gate.waiting, self);
  return true;
}

void open(Gate& gate) {
  ++gate.round;
  wake(gate.waiting);
}

void abandon(fmt::string_view format, fmt::format_args arguments) {
  diagnosis = fmt::format("kernel {}, block {}, thread {}: {}", self->block->launch.name,
                          self->block->index, self->index, fmt::vformat(format, arguments));
  for (;;) self->fiber.pause();
}

u32 thread_index() { return self->index; }
u32 block_index() { return self->block->index; }
u32 block_threads() { return self->block->launch.threads; }
u32 grid_blocks() { return self->block->launch.blocks; }
void* shared_bytes() { return self->block->shared; }

}  // namespace simulator
