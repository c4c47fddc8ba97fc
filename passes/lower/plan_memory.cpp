// Plans a program's memory. The arena is a row of slots, and a buffer holds one from its writer to
// its last reader. Sizes are symbolic, so only buffers whose sizes can be compared share a slot.
// A donated input is one more slot, which cannot grow.
#include <algorithm>

#include "passes/lower/schedule.h"

namespace tinyfuse {
namespace {

struct Slot {
  Size bytes;
  int64_t typical_bytes;
  int busy_until;  // the last launch that uses it
  int donor = -1;
};

// The free slot that wastes least. A tiny buffer leaves a large one to those that need it.
Slot* best_slot(std::vector<Slot>& slots, const Size& bytes, int64_t typical_bytes, int launch) {
  const auto waste = [&](const Slot& slot) { return std::abs(slot.typical_bytes - typical_bytes); };
  Slot* best = nullptr;
  for (Slot& slot : slots) {
    if (slot.busy_until >= launch || (best != nullptr && waste(slot) >= waste(*best))) continue;
    if (slot.typical_bytes / 16 > typical_bytes) continue;
    if (provably_le(bytes, slot.bytes) || (slot.donor < 0 && provably_le(slot.bytes, bytes)))
      best = &slot;
  }
  return best;
}

// Whether a map kernel's only result may replace an input, since each element is read only by the
// thread that then writes it.
bool can_replace(const Program& program, const Launch& launch, const Kernel& kernel, int input) {
  if (kernel.template_file != kMap.file || launch.writes.size() != 1 ||
      program.buffers[launch.writes[0]].type.dtype != program.buffers[input].type.dtype ||
      byte_count(program.buffers[launch.writes[0]].type) != byte_count(program.buffers[input].type))
    return false;
  return std::ranges::all_of(kernel.functions, [&](const Function& function) {
    const auto store = std::ranges::find(function.body, Opcode::store, &Instruction::code);
    return std::ranges::all_of(function.body, [&](const Instruction& each) {
      const bool touches =
          each.code == Opcode::store ||
          (each.code == Opcode::load &&
           std::get<BufferArgument>(launch.arguments[each.parameter]).buffer == input);
      return !touches || (each.index == store->index && each.whole_vector);
    });
  });
}

Size aligned(const Size& bytes) { return ceil_div(bytes, kBufferAlignment) * kBufferAlignment; }

void plan_exchange(Program& program) {
  program.exchange_bytes = kBufferAlignment;
  for (Buffer& buffer : program.buffers) {
    if (buffer.storage != Storage::exchange) continue;
    buffer.offset = program.exchange_bytes;
    // Reserving its largest size keeps the offsets constant, however many buffers there are.
    const int64_t elements = range_of(element_count(buffer.type.shape)).max;
    program.exchange_bytes = buffer.offset + aligned(elements * 8 / buffer.per_word);
  }
}

}  // namespace

void plan_memory(Program& program, std::span<const Kernel> kernels,
                 const std::set<std::string>& donated) {
  std::vector<int> last_use(program.buffers.size());
  for (int launch = 0; launch < program.launches.size(); ++launch) {
    for (const int buffer : buffers_of(program.launches[launch])) last_use[buffer] = launch;
  }

  std::vector<Slot> slots;
  for (int id = 0; id < program.buffers.size(); ++id) {
    const Buffer& input = program.buffers[id];
    if (input.storage != Storage::input || !donated.contains(input.name)) continue;
    const Size bytes = byte_count(input.type);
    slots.push_back({bytes, evaluate(bytes, program.typical), last_use[id], id});
  }
  std::map<int, size_t> slot_of;
  for (int launch = 0; launch < program.launches.size(); ++launch) {
    for (const int buffer : program.launches[launch].writes) {
      if (program.buffers[buffer].storage != Storage::arena || slot_of.contains(buffer)) continue;
      const Size bytes = byte_count(program.buffers[buffer].type);
      Slot* slot = best_slot(slots, bytes, evaluate(bytes, program.typical), launch);
      for (Slot& each : slots) {
        if (each.donor >= 0 && last_use[each.donor] == launch && each.busy_until == launch &&
            can_replace(program, program.launches[launch], kernels[launch], each.donor))
          slot = &each;
      }
      if (slot == nullptr) slot = &slots.emplace_back();
      const Size room = slot->bytes == 0 ? bytes : max(slot->bytes, bytes);
      *slot = {room, evaluate(room, program.typical), last_use[buffer], slot->donor};
      slot_of[buffer] = slot - slots.data();
    }
  }

  std::vector<Size> offsets;
  for (const Slot& slot : slots) {
    offsets.push_back(program.arena_bytes);
    if (slot.donor < 0) program.arena_bytes = program.arena_bytes + aligned(slot.bytes);
  }
  for (const auto& [buffer, slot] : slot_of) {
    program.buffers[buffer].offset = offsets[slot];
    program.buffers[buffer].donor = slots[slot].donor;
  }
  if (program.schedule == DecodeMode::persistent) plan_exchange(program);
}

}  // namespace tinyfuse
