// Kernels are compiled with a call before each load and store, so the checks here are exact to the
// byte: bounds, alignment, and what a dependent launch may touch before its wait.
#include "device_memory.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "machine.h"

namespace simulator {
namespace {

// Unused addresses on both sides of an allocation, so that a stray access misses its neighbours.
constexpr size_t kMargin = size_t{16} << 20;

struct Allocation {
  uintptr_t start = 0;
  size_t bytes = 0;
  int card = 0;
  std::vector<char> unsettled;  // empty, or a flag for each byte: written by a running kernel

  bool holds(uintptr_t address, size_t count) const {
    return address - start <= bytes && count <= bytes - (address - start);
  }
};

std::map<uintptr_t, Allocation> allocations;
std::array<Allocation*, 64> recent;
size_t used_bytes = 0;

// The allocation whose margins hold the address.
Allocation* near(uintptr_t address) {
  const auto after = allocations.upper_bound(address + kMargin);
  if (after == allocations.begin()) return nullptr;
  Allocation& allocation = std::prev(after)->second;
  return address < allocation.start + allocation.bytes + kMargin ? &allocation : nullptr;
}

Allocation* find(const void* pointer, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  Allocation*& found = recent[address / kMargin % recent.size()];
  if (found == nullptr || !found->holds(address, bytes)) found = near(address);
  const bool is_reached =
      found != nullptr && found->holds(address, bytes) && found->card == current_card;
  return is_reached ? found : nullptr;
}

const char* verb(Access access) { return access == Access::read ? "reads" : "writes"; }

i64 shared_offset(const void* address) {
  return static_cast<i64>(reinterpret_cast<uintptr_t>(address) -
                          reinterpret_cast<uintptr_t>(self->block->shared));
}

bool in_shared(const void* address, size_t bytes) {
  const i64 offset = shared_offset(address);
  return offset >= 0 && offset + bytes <= self->block->launch.shared_bytes;
}

[[noreturn]] void bad_access(const char* why, const void* pointer, size_t bytes, Access access) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (const Allocation* allocation = near(address)) {
    fault("{}: {} {} bytes at offset {} of a global allocation of {} bytes", why, verb(access),
          bytes, static_cast<i64>(address - allocation->start), allocation->bytes);
  }
  if (std::abs(shared_offset(pointer)) < i64{1} << 20) {
    fault("{}: {} {} bytes at offset {} of the block's {} bytes of shared memory", why,
          verb(access), bytes, shared_offset(pointer), self->block->launch.shared_bytes);
  }
  fault("{}: {} {} bytes at address {}", why, verb(access), bytes, pointer);
}

void check_alignment(const void* address, size_t bytes, size_t alignment, Access access) {
  if ((reinterpret_cast<uintptr_t>(address) & (alignment - 1)) == 0) return;
  bad_access("misaligned", address, bytes, access);
}

// The kernel's own constant tables.
bool in_module(const void* address) {
  Dl_info place;
  Dl_info kernel;
  return dladdr(address, &place) != 0 && dladdr(self->block->launch.entry, &kernel) != 0 &&
         place.dli_fbase == kernel.dli_fbase;
}

}  // namespace

int current_card = 0;

void* allocate(size_t bytes) {
  if (bytes > free_bytes()) return nullptr;
  void* mapping = mmap(nullptr, bytes + 2 * kMargin, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* memory = static_cast<char*>(mapping) + kMargin;
  if (mprotect(memory, bytes, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping, bytes + 2 * kMargin);
    return nullptr;
  }
  std::memset(memory, kPoison, bytes);
  const auto start = reinterpret_cast<uintptr_t>(memory);
  allocations[start] = {start, bytes, current_card};
  used_bytes += bytes;
  return memory;
}

bool deallocate(void* memory) {
  const auto found = allocations.find(reinterpret_cast<uintptr_t>(memory));
  if (found == allocations.end()) return false;
  munmap(static_cast<char*>(memory) - kMargin, found->second.bytes + 2 * kMargin);
  used_bytes -= found->second.bytes;
  allocations.erase(found);
  recent = {};
  return true;
}

size_t free_bytes() { return kMemoryBytes - used_bytes; }

bool is_allocated(const void* address, size_t bytes) { return find(address, bytes) != nullptr; }

void settle_writes() {
  for (auto& [start, allocation] : allocations) allocation.unsettled.clear();
}

void check_global(const void* address, size_t bytes, size_t alignment, Access access) {
  Allocation* allocation = find(address, bytes);
  if (allocation == nullptr) bad_access("out of bounds", address, bytes, access);
  check_alignment(address, bytes, alignment, access);
  const size_t offset = reinterpret_cast<uintptr_t>(address) - allocation->start;
  std::vector<char>& unsettled = allocation->unsettled;
  if (access == Access::write) {
    if (self->block->may_overlap) {
      bad_access("before wait_for_earlier_kernels", address, bytes, access);
    }
    unsettled.resize(allocation->bytes);
    std::memset(&unsettled[offset], 1, bytes);
    polls_without_progress = 0;
  } else if (self->block->may_overlap && !unsettled.empty() &&
             std::memchr(&unsettled[offset], 1, bytes) != nullptr) {
    bad_access("before wait_for_earlier_kernels, while one may be writing there", address, bytes,
               access);
  }
}

void check_shared(const void* address, size_t bytes, size_t alignment, Access access) {
  if (!in_shared(address, bytes)) bad_access("out of bounds", address, bytes, access);
  check_alignment(address, bytes, alignment, access);
}

void check_any(const void* address, size_t bytes, size_t alignment, Access access) {
  if (self->fiber.stack_holds(address)) return;
  if (in_shared(address, bytes)) return check_alignment(address, bytes, alignment, access);
  if (access == Access::read && !is_allocated(address, bytes) && in_module(address)) return;
  check_global(address, bytes, alignment, access);
}

}  // namespace simulator

using simulator::Access;

u32 shared_address(const void* pointer) {
  simulator::check_shared(pointer, 0, 1, Access::read);
  return simulator::shared_offset(pointer) + simulator::kReservedShared;
}

// Most accesses are to the thread's own variables.
static void check_quickly(const void* address, size_t bytes, Access access) {
  if (!simulator::self->fiber.stack_holds(address)) simulator::check_any(address, bytes, 1, access);
}

// The calls that the compiler inserts. The linker's --wrap renames them, so that they reach these
// functions even in a program that has the real sanitizers' run-time libraries.
#pragma GCC visibility push(default)
extern "C" {

#define DEFINE_CHECKS(BYTES)                                 \
  void __wrap___asan_load##BYTES##_noabort(void* address) {  \
    check_quickly(address, BYTES, Access::read);             \
  }                                                          \
  void __wrap___asan_store##BYTES##_noabort(void* address) { \
    check_quickly(address, BYTES, Access::write);            \
  }
DEFINE_CHECKS(1)
DEFINE_CHECKS(2)
DEFINE_CHECKS(4)
DEFINE_CHECKS(8)
DEFINE_CHECKS(16)

void __wrap___asan_loadN_noabort(void* address, size_t bytes) {
  check_quickly(address, bytes, Access::read);
}

void __wrap___asan_storeN_noabort(void* address, size_t bytes) {
  check_quickly(address, bytes, Access::write);
}

struct TypeMismatch {
  const char* file;
  u32 line;
  u32 column;
  const void* type;
  unsigned char log_alignment;
};

void __wrap___ubsan_handle_type_mismatch_v1(const TypeMismatch* mismatch, void* address) {
  simulator::fault("misaligned: line {} needs a multiple of {} bytes, and has address {}",
                   mismatch->line, 1 << mismatch->log_alignment, address);
}
}
#pragma GCC visibility pop
