// Copies to shared memory: cp.async, and TMA with its barriers. A copy reads its source and poisons
// its destination at issue, and lands only when it is waited for.
#include <algorithm>
#include <cstring>

#include "device_memory.h"
#include "machine.h"
#include "tensor_map.h"

using namespace simulator;

namespace {

u32 offset_of(const Barrier& barrier) {
  check_shared(&barrier, sizeof barrier, alignof(Barrier), Access::write);
  return shared_address(&barrier) - kReservedShared;
}

// That of the barrier at the same place in `block`.
MemoryBarrier& state_of(const Barrier& barrier, Block& block = *self->block) {
  const auto found = block.memory_barriers.find(offset_of(barrier));
  if (found == block.memory_barriers.end()) {
    fault("the barrier at shared offset {} is used before barrier_init", offset_of(barrier));
  }
  return found->second;
}

Block& block_of_pair(u32 rank) {
  if (self->block->partner == nullptr || rank > 1) fault("there is no block {} of a pair", rank);
  Block& block = self->block->index % 2 == rank ? *self->block : *self->block->partner;
  if (block.gate.expected == 0) fault("reaches into block {}, which has ended", block.index);
  return block;
}

void end_phase_if_complete(MemoryBarrier& barrier) {
  if (barrier.missing > 0 || barrier.announced_bytes != 0) return;
  barrier.missing = barrier.arrivals;
  barrier.parity ^= 1;
  wake(barrier.waiting);
}

void arrive(Barrier& barrier, Block& block, int bytes) {
  MemoryBarrier& state = state_of(barrier, block);
  if (state.missing == 0) {
    fault("arrives at the barrier at shared offset {}, whose last phase has had no barrier_wait",
          offset_of(barrier));
  }
  state.announced_bytes += bytes;
  if (--state.missing == 0) wake(state.waiting);
  end_phase_if_complete(state);
}

void land_tiles(MemoryBarrier& barrier) {
  for (const Tile& tile : barrier.tiles) {
    std::memcpy(tile.to, tile.bytes.data(), tile.bytes.size());
    barrier.announced_bytes -= static_cast<i64>(tile.bytes.size());
  }
  barrier.tiles.clear();
  if (barrier.announced_bytes < 0) {
    fault("load_tile brings {} bytes more than were announced", -barrier.announced_bytes);
  }
  end_phase_if_complete(barrier);
}

// Reads one row of a box, with zeros out of bounds.
void read_row(const TensorLayout& layout, const std::array<i64, 5>& at, std::byte* row) {
  std::memset(row, 0, layout.box[0] * layout.byte_strides[0]);
  const i64 first = std::max<i64>(at[0], 0);
  const i64 end = std::min(at[0] + layout.box[0], static_cast<i64>(layout.extents[0]));
  if (first >= end) return;
  const std::byte* from = layout.base + first * layout.byte_strides[0];
  for (int axis = 1; axis < 5; ++axis) {
    if (static_cast<u64>(at[axis]) >= layout.extents[axis]) return;
    from += at[axis] * layout.byte_strides[axis];
  }
  const size_t bytes = (end - first) * layout.byte_strides[0];
  check_global(from, bytes, 1, Access::read);
  std::memcpy(row + (first - at[0]) * layout.byte_strides[0], from, bytes);
}

void start_tile(void* to, const TensorMap& map, Barrier& done, u32 rank,
                const std::array<i64, 5>& corner, Block& block = *self->block) {
  TensorLayout layout;
  std::memcpy(&layout, map.bytes, sizeof layout);
  if (layout.mark != TensorLayout::kMark) fault("load_tile's tensor map was never encoded");
  if (layout.rank != rank) fault("load_tile has {} coordinates for {} axes", rank, layout.rank);
  if (corner[0] * layout.byte_strides[0] % 16 != 0) {
    fault("misaligned: load_tile starts at column {}, not on a multiple of 16 bytes", corner[0]);
  }
  const size_t row_bytes = layout.box[0] * layout.byte_strides[0];
  const size_t rows = size_t{layout.box[1]} * layout.box[2] * layout.box[3] * layout.box[4];
  check_shared(to, rows * row_bytes, 128, Access::write);
  const u32 start = shared_address(to);

  MemoryBarrier& barrier = state_of(done, block);
  Tile& tile = barrier.tiles.emplace_back();
  tile.to = block.shared + (start - kReservedShared);
  tile.bytes.resize(rows * row_bytes);
  for (size_t row = 0; row < rows; ++row) {
    std::array<i64, 5> at = corner;
    for (size_t axis = 1, rest = row; axis < 5; rest /= layout.box[axis++]) {
      at[axis] += static_cast<i64>(rest % layout.box[axis]);
    }
    std::byte values[256 * 4];
    read_row(layout, at, values);
    for (size_t piece = 0; piece < row_bytes; piece += 16) {
      const u32 address = start + row * row_bytes + piece;
      const u32 offset = (layout.swizzled ? swizzle(address) : address) - start;
      std::memcpy(&tile.bytes[offset], values + piece, 16);
    }
  }
  std::memset(tile.to, kPoison, tile.bytes.size());
  if (barrier.missing == 0) wake(barrier.waiting);
}

}  // namespace

Packet load_once(const void* from, bool /*with_neighbours*/) {
  check_global(from, sizeof(Packet), alignof(Packet), Access::read);
  return *static_cast<const Packet*>(from);
}

void prefetch_to_l2(const void* line) { check_global(line, 1, 1, Access::read); }

// L2 is coherent, so a prefetch may come before a write that it is to see.
void prefetch_span(const void* from, int bytes) {
  if (bytes <= 0 || bytes % 16 != 0 || reinterpret_cast<uintptr_t>(from) % 16 != 0)
    fault("misaligned: prefetch_span of {} bytes at {}", bytes, from);
  if (!is_allocated(from, bytes)) check_global(from, bytes, 16, Access::read);
}

void copy_async(void* to, const void* from, bool in_bounds) {
  check_shared(to, sizeof(Packet), alignof(Packet), Access::write);
  self->copies.push_back({to, in_bounds ? load_once(from) : Packet{}, self->committed});
  std::memset(to, kPoison, sizeof(Packet));
}

void copy_weights_async(void* to, const void* from, bool) { copy_async(to, from, true); }

void copy_packet_async(void* to, const void* from) { copy_async(to, from, true); }

void copy_word_async(void* to, const void* from) {
  check_shared(to, sizeof(u32), alignof(u32), Access::write);
  check_global(from, sizeof(u32), alignof(u32), Access::read);
  self->copies.push_back({to, {*static_cast<const u32*>(from)}, self->committed, sizeof(u32)});
  std::memset(to, kPoison, sizeof(u32));
}

void copy_commit() { ++self->committed; }

void simulator::copy_wait(int pending) {
  std::erase_if(self->copies, [&](const Copy& copy) {
    const bool due = copy.group < self->committed - pending;
    if (due) std::memcpy(copy.to, &copy.packet, copy.bytes);
    return due;
  });
}

void barrier_init(Barrier& barrier, int arrivals) {
  if (arrivals < 1 || arrivals >= 1 << 20) fault("barrier_init with {} arrivals", arrivals);
  MemoryBarrier& state = self->block->memory_barriers[offset_of(barrier)];
  if (!state.tiles.empty() || !state.waiting.empty()) fault("barrier_init of a barrier in use");
  state = {arrivals, arrivals};
}

void barrier_arrive(Barrier& barrier) { arrive(barrier, *self->block, 0); }
void barrier_arrive_expecting(Barrier& barrier, int bytes) { arrive(barrier, *self->block, bytes); }
void barrier_arrive_in(Barrier& barrier, int block) { arrive(barrier, block_of_pair(block), 0); }

void barrier_arrive_after_copies(Barrier& barrier) {
  size_t total = 0;
  for (const Copy& copy : self->copies) {
    const auto* bytes = reinterpret_cast<const std::byte*>(&copy.packet);
    state_of(barrier).tiles.push_back(
        {static_cast<std::byte*>(copy.to), {bytes, bytes + copy.bytes}});
    total += copy.bytes;
  }
  arrive(barrier, *self->block, static_cast<int>(total));
  self->copies.clear();
}

void sync_pair() {
  Block& block = *self->block;
  if (block.partner == nullptr) fault("sync_pair in a kernel that has no pairs");
  meet(block.gate, {"sync_pair"}, nullptr, [&] {
    ++block.pair_syncs;
    wake(block.partner->awaiting_partner);
  });
  while (block.partner->pair_syncs < block.pair_syncs)
    wait_in(block.awaiting_partner, {"sync_pair"});
}

void barrier_wait(Barrier& barrier, int parity, int line) {
  if (parity != 0 && parity != 1) fault("barrier_wait with parity {}", parity);
  MemoryBarrier& state = state_of(barrier);
  while (state.parity == parity) {
    if (state.missing == 0 && !state.tiles.empty()) {
      land_tiles(state);
    } else {
      wait_in(state.waiting, {"barrier_wait", line});
    }
  }
}

void load_bytes(void* to, const void* from, int bytes, Barrier& done, bool) {
  if (bytes <= 0 || bytes % 16 != 0) fault("load_bytes of {} bytes, not a multiple of 16", bytes);
  check_shared(to, bytes, 16, Access::write);
  check_global(from, bytes, 16, Access::read);
  MemoryBarrier& barrier = state_of(done);
  const auto* source = static_cast<const std::byte*>(from);
  barrier.tiles.push_back({static_cast<std::byte*>(to), {source, source + bytes}});
  std::memset(to, kPoison, bytes);
  if (barrier.missing == 0) wake(barrier.waiting);
}

void load_tile(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  start_tile(to, map, done, 3, {x, y, z, 0, 0});
}

void load_tile(void* to, const TensorMap& map, Barrier& done, int x, int y, int z, int w) {
  start_tile(to, map, done, 4, {x, y, z, w, 0});
}

void load_tile_for_pair(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  for (const u32 rank : {0, 1}) start_tile(to, map, done, 3, {x, y, z, 0, 0}, block_of_pair(rank));
}

void load_tile_for_pair(void* to, const TensorMap& map, Barrier& done, int x, int y, int z, int w) {
  for (const u32 rank : {0, 1}) start_tile(to, map, done, 4, {x, y, z, w, 0}, block_of_pair(rank));
}
