// Global memory, and the checks that every access by a kernel goes through.
#pragma once

#include <cstddef>

#include "twin.h"

namespace simulator {

inline constexpr size_t kMemoryBytes = size_t{4} << 30;

// Whose context the running call is in. Memory belongs to the card that allocated it, and no other
// can reach it.
extern int current_card;

// Returns poisoned memory, or null if there is no room.
void* allocate(size_t bytes);
// Returns false if this is not the start of an allocation.
bool deallocate(void* memory);
size_t free_bytes();
bool is_allocated(const void* address, size_t bytes);

// Records that all earlier kernels have ended, so that a dependent launch may read their results.
void settle_writes();

enum class Access { read, write };

// These fault unless the running thread may make the access.
void check_global(const void* address, size_t bytes, size_t alignment, Access access);
void check_shared(const void* address, size_t bytes, size_t alignment, Access access);
void check_any(const void* address, size_t bytes, size_t alignment, Access access);

}  // namespace simulator
